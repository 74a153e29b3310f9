"""Reports, plots and the model card."""
