"""Statistics of the float model: measured, cached, or read from other tools."""
