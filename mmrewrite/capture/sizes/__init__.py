"""Symbolic sizes: keep them dynamic, and record what a capture assumed about them."""
