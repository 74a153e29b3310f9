"""Checkpoint layouts on disk."""
