"""Run a translation with torch's operators in the place of ONNX's, to use it as a decomposition."""
