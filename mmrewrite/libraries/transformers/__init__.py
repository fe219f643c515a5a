"""Rules for the transformers library."""
