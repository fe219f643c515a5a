"""The built-in backends. Each is declared by name here, and its module loads on first use."""

from mmrewrite.backends.base import register_backend

DEFAULT_BACKEND = "onnxruntime"

register_backend("onnxruntime", "onnx", f"{__name__}.onnxruntime.backend.OnnxRuntime")
register_backend("openvino", "onnx", f"{__name__}.openvino.backend.OpenVino")
register_backend("tensorrt", "onnx", f"{__name__}.tensorrt.backend.TensorRt")
register_backend("ncnn", "torchscript", f"{__name__}.ncnn.backend.Ncnn")
register_backend("torchscript", "torchscript", f"{__name__}.torchscript.TorchScript")
register_backend("executorch", "program", f"{__name__}.executorch.backend.ExecuTorch")
register_backend("litert", "program", f"{__name__}.litert.backend.LiteRt")
register_backend("aotinductor", "program", f"{__name__}.aotinductor.AotInductor")
