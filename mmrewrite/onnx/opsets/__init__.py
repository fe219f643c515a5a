"""Bring an ONNX model to the lowest opset, from a wanted one up, that has all its nodes."""
