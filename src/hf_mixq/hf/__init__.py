"""All that knows Transformers and accelerate: sources, a model's structure, replaying its blocks, packed modules."""
