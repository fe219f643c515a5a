"""The sessions that need only NumPy and their own runtime, which each imports when it is opened."""
