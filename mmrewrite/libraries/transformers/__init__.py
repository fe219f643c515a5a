"""transformers: the model source `hf:NAME`, and rules for its models."""
