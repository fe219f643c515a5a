"""Rewrite the statements and expressions of a function as calls of the runtime."""
