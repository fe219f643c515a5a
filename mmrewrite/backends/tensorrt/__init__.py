"""TensorRT: an ONNX file that it accepts, and an engine where there is a GPU."""
