"""The stages in order, and the entry points that run them."""
