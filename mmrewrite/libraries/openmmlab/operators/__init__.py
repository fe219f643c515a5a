"""mmcv's compiled operators: in torch where no build of them exists, and as standard ONNX."""
