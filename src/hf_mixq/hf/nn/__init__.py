"""Packed layers and their kernels."""
