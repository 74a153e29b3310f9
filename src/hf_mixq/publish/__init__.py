"""Reports, pictures, the model card and the Hub."""
