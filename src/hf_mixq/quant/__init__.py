"""Tensors to codes. Nothing here knows of models."""
