# For backends that build from ONNX. docs/deploying.md lists the other keys.
onnx_config = dict(save_file="end2end.onnx", optimize=True)
