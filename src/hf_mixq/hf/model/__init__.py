"""The only code that knows architectures and accelerate."""
