"""INT8: quantized layers, source patches that add them, and calibration to an error budget."""

from mmrewrite.quantization import quant_nn
from mmrewrite.quantization.calibration import calibrate
from mmrewrite.quantization.checkpoints import restore
from mmrewrite.quantization.classes import (
    add_quant_to_module,
    list_class_to_patch,
    list_patch_sites,
)
from mmrewrite.quantization.errors import AccuracyError, CalibrationError
from mmrewrite.quantization.patches import (
    DEFAULT_PATCHES,
    Patch,
    Patch2ArgsNode,
    PatchAdd2ArgsNode,
    PatchAttention,
    PatchLayer,
)
from mmrewrite.quantization.pipeline import quantize
from mmrewrite.quantization.quant_nn import QuantConv1d, QuantConv2d, QuantConv3d, QuantLinear
from mmrewrite.quantization.quantizer import QuantDescriptor, TensorQuantizer

__all__ = [
    "DEFAULT_PATCHES",
    "AccuracyError",
    "CalibrationError",
    "Patch",
    "Patch2ArgsNode",
    "PatchAdd2ArgsNode",
    "PatchAttention",
    "PatchLayer",
    "QuantConv1d",
    "QuantConv2d",
    "QuantConv3d",
    "QuantDescriptor",
    "QuantLinear",
    "TensorQuantizer",
    "add_quant_to_module",
    "calibrate",
    "list_class_to_patch",
    "list_patch_sites",
    "quant_nn",
    "quantize",
    "restore",
]
