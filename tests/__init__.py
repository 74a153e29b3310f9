import gc

gc.set_threshold(50_000)  # at the default, the imports alone set off dozens of full collections
