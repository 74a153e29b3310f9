"""Applies a plan to a model, one block at a time."""
