"""The types that all other packages pass around."""
