"""Predicts the KL that each scheme costs each layer. It is given only units that may be quantized."""
