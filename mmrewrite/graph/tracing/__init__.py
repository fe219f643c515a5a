"""Record a running model as graphs."""
