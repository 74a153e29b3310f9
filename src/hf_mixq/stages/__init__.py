"""The stages of a run. Each has an entry module, such as `calibrate`, beside a package of its parts."""
