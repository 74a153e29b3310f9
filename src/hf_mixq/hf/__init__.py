"""Holds all code that knows Transformers and accelerate: sources, model structure, block replay, packed modules."""
