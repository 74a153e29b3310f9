"""The public calls, which wire sources, stages, formats and publishing together."""
