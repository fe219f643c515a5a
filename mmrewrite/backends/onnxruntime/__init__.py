"""ONNX Runtime, the default backend."""
