"""Chooses a scheme for each unit, from tables of sizes and sensitivities."""
