"""The KL that each scheme is predicted to cost each layer."""
