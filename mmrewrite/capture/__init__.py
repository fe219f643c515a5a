"""From a model and an example to a program or an ONNX model, with flat inputs and outputs."""
