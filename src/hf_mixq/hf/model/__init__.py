"""Holds the only code that knows architectures and accelerate."""
