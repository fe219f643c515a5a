"""Everything that reads, writes or edits ONNX graphs."""
