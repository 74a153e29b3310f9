"""Modules that hold packed weights, and their kernels."""
