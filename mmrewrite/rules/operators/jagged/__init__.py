"""Nested tensors with one ragged axis, which ONNX lacks, as their values and offsets."""
