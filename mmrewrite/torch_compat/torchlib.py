"""PyTorch's own ONNX translations, and the recorder to which a translation adds its nodes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _building, _core, _registration, _tensors


def stock_registry(opset: int) -> _registration.ONNXRegistry:
    """Return torchlib's translations. This takes half a second to build, so don't change it."""
    return _registry(opset, "torchvision" in sys.modules)


@functools.cache
def _registry(opset: int, with_torchvision: bool) -> _registration.ONNXRegistry:
    """torchlib has torchvision's operators only if they exist by the time that it is asked."""
    return _registration.ONNXRegistry.from_torchlib(opset)


def stock_translation(op: torch._ops.OpOverload, opset: int) -> Callable[..., Any] | None:
    """Return torchlib's translation of `op` for real tensors, if it has one."""
    found = stock_registry(opset).get_decomps(op)
    return next((entry.onnx_function for entry in found if not entry.is_complex), None)


def _translation() -> _building.OpRecorder:
    assert _core.current_tracer is not None, "no operator is being translated"
    return _core.current_tracer


def recorded_nodes() -> list[ir.Node]:
    """The nodes of the translation under way, to which more may be appended."""
    return _translation().nodes


def target_opset() -> int:
    """Return the opset of the translation under way."""
    return int(_translation().opset.version)


def new_value(name: str, dtype: torch.dtype) -> ir.Value:
    """Make a value on which torchlib's later translations can use Python's operators."""
    kind = ir.TensorType(onnx_dtype(dtype))
    return _tensors.SymbolicTensor(_translation().opset, name=name, type=kind)


def onnx_dtype(dtype: torch.dtype) -> ir.DataType:
    """Return ONNX's dtype for torch's."""
    return _core.torch_dtype_to_onnx_dtype(dtype)


def onnx_tensor(tensor: torch.Tensor) -> ir.TensorProtocol:
    """Wrap a tensor as an ONNX constant."""
    return _core.TorchTensor(tensor.detach().cpu().contiguous())


def onnx_argument(argument: Any) -> Any:
    """Convert a dtype, device, layout or memory format to what torchlib takes for it."""
    return _core._convert_fx_arg_to_onnx_arg(argument, {}, {})
