"""Text as users bring it, turned into rows of tokens."""
