"""The only code that touches private names of torch or onnxscript, one file per concern."""
