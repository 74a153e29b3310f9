"""What each scheme would cost each layer in quality."""
