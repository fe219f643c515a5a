"""OpenVINO, from the ONNX model."""
