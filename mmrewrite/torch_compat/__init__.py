"""Thin access to the private names of torch and onnxscript, and the table of patches to them."""
