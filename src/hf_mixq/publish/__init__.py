"""Loading, saving, validating, exporting and uploading checkpoints."""
