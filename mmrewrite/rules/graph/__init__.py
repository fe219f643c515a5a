"""Passes that make an exported graph faster. Each leaves alone whatever it isn't sure of."""
