"""Where a model's float weights come from, and which side files belong to them."""
