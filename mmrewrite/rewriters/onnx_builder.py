"""The public name of the ONNX builder, with which operator rules write their translations."""

from mmrewrite.onnx.builder import *  # noqa: F403
from mmrewrite.onnx.builder import __all__ as __all__
