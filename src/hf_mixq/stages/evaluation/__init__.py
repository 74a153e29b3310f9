"""Quality against the float model."""
