"""Passes on an `onnx_ir.Model`. Each edits in place, and returns the number of its changes."""
