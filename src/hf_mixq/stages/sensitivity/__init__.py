"""Predicts the KL that each scheme costs each layer."""
