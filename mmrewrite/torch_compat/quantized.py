"""Read the packed weights of `torch.ao`, and reach the operators of its decomposed form."""

from __future__ import annotations

import contextlib
import importlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmrewrite.torch_compat.operators import bind


class Weight(NamedTuple):
    """`(integers - zeros) * scales` along `axis`, then `bias`. Float16 weights have no scales."""

    integers: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    axis: int = 0
    bias: Tensor | None = None


def define_decomposed_operators() -> None:
    """Have `torch.ops.quantized_decomposed` defined, if this version of torch has it."""
    with contextlib.suppress(ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        importlib.import_module("torch.ao.quantization.fx._decomposed")


def weight_of(tensor: Tensor, bias: Tensor | None = None) -> Weight:
    """Take a quantized tensor apart. One scale and zero point are vectors of one element."""
    bias = None if bias is None else bias.detach()
    if not tensor.is_quantized:
        return Weight(tensor.half(), None, None, 0, bias)
    if tensor.qscheme() is torch.per_tensor_affine:
        grid = torch.tensor([tensor.q_scale()]), torch.tensor([tensor.q_zero_point()])
        return Weight(tensor.int_repr().contiguous(), *grid, 0, bias)
    scales, zeros = tensor.q_per_channel_scales().float(), tensor.q_per_channel_zero_points()
    integers = tensor.int_repr().contiguous()
    if tensor.dtype is torch.quint4x2:  # whose kernels have the scale and the offset in float16
        integers = torch.stack([integers & 15, integers >> 4], -1).view(tensor.shape)
        scales, offsets = scales.half().float(), (zeros * scales).half().float()
        zeros = offsets / scales
    return Weight(integers, scales, zeros, tensor.q_per_channel_axis(), bias)


def is_packed(value: Any) -> bool:
    """Whether a value is the packed parameters of a quantized layer."""
    return isinstance(value, torch.ScriptObject) and "ParamsBase" in value._type().name()  # type: ignore[attr-defined]


def unpack(packed: Any) -> Weight:
    """Return what the packed parameters of a linear layer, a convolution or an embedding hold."""
    if "Embedding" in packed._type().name():
        return weight_of(torch.ops.quantized.embedding_bag_unpack(packed))
    if "Linear" in packed._type().name():
        return weight_of(*torch.ops.quantized.linear_unpack(packed))
    return weight_of(*packed.unpack())


def unpack_cell(packed: Any) -> tuple[Weight, Weight, bool]:
    """Return a recurrent layer's weights for input and state, and whether it rounds to 7 bits."""
    (_, _, _, integers, (first, second)), *_ = packed.__getstate__()
    return unpack(first), unpack(second), bool(integers and integers[0])


def with_scale(tensor: Tensor, scale: float) -> Tensor:
    """Return a tensor quantized as a whole, with the same integers at another scale."""
    return torch._make_per_tensor_quantized_tensor(tensor.int_repr(), scale, tensor.q_zero_point())


def in_order(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the arguments of a call of the operator `name` by position."""
    if not kwargs:
        return tuple(args)
    namespace, _, name = name.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), name)
    overloads = (getattr(packet, each) for each in packet.overloads())
    kwargs = {"self" if key == "input" else key: value for key, value in kwargs.items()}
    calls = (bind(overload, args, kwargs) for overload in overloads)
    fitting = (call for call in calls if kwargs.keys() <= set(list(call)[len(args) :]))
    return tuple(min(fitting, key=len).values())


def operator_name(function: object) -> str:
    """Return "quantized::add" for such an operator, and "add" for aten's in any spelling."""
    packet = getattr(function, "overloadpacket", function)
    name = getattr(packet, "_qualified_op_name", None) or getattr(function, "__name__", "")
    return name.removeprefix("aten::").removeprefix("prim::")
