"""Reads users' datasets and turns them into samples of token ids."""
