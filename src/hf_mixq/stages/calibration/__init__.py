"""Measures the float model on the calibration text, and caches the statistics."""
