"""Applies a plan to a model, block by block."""
