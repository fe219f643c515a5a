"""Compare deployed files with the original model, and say who is at fault if they differ."""
