"""torch's functions on a jagged tensor.

One that leaves the batch and the ragged axis alone runs on the packed values. One that works along
the ragged axis runs on the padded form.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mmrewrite.rules.operators.common import INF, aten, known
from mmrewrite.rules.operators.jagged.tensor import HANDLERS, Function, Jagged, refusal

F = torch.nn.functional

# Elementwise, though no operator of that name has the `pointwise` tag.
_ELEMENTWISE = (
    "to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "cpu",
    "cuda", "detach", "clone", "copy", "fill", "zero", "zeros_like", "ones_like", "full_like",
    "dropout", "masked_fill", "where", "clip", "relu6", "selu", "celu", "elu", "leaky_relu", "gelu",
    "silu", "mish", "hardtanh", "hardswish", "hardsigmoid", "softplus", "softsign", "log_sigmoid",
    "tanhshrink", "hardshrink", "softshrink", "threshold", "requires_grad",
)  # fmt: skip
# The position and the default of `dim`, among the arguments that follow the tensor.
_ALONG = {
    "chunk": (1, 0), "split": (1, 0), "split_with_sizes": (1, 0), "narrow": (0, 0),
    "select": (0, 0), "squeeze": (0, 0), "unflatten": (0, 0), "glu": (0, -1), "normalize": (1, 1),
    "unsqueeze": (0, 0), "cat": (0, 0), "concat": (0, 0), "stack": (0, 0),
}  # fmt: skip


def _handles(names: str) -> Callable[[Function], Function]:
    def register(handler: Function) -> Function:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


def _is_elementwise(name: str) -> bool:
    if name.startswith("__") or name.strip("_") in _ELEMENTWISE:
        return True
    packet = getattr(aten, name.strip("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def elementwise(function: Function, *args: Any, **kwargs: Any) -> Jagged:
    """A dense operand that has a batch axis is repeated for each value of its row."""
    if not _is_elementwise(function.__name__):
        raise refusal(function.__name__)
    x = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Jagged))

    def packed(operand: Tensor | Jagged) -> Tensor:
        if isinstance(operand, Jagged):
            return operand.packed
        if operand.ndim < x.ndim:
            return operand
        if known(operand.shape[0] == 1):
            return operand[0]
        if operand.ndim > x.ndim or not known(operand.shape[x.ragged] == 1):
            return x.unpadded(operand).packed
        row = x.rows.row_of_each(x.packed.shape[x.ragged - 1])
        return operand.squeeze(x.ragged)[row].movedim(0, x.ragged - 1)

    args, kwargs = tree_map_only((Tensor, Jagged), packed, (args, kwargs))
    return tree_map_only(Tensor, x.holding, function(*args, **kwargs))


HANDLERS[None] = elementwise


@_handles("linear embedding layer_norm rms_norm")
def on_last_axes(function: Function, *args: Any, **kwargs: Any) -> Jagged:
    leaves = tree_leaves((args, kwargs))
    x = next(leaf for leaf in leaves if isinstance(leaf, Jagged))
    if any(leaf is x.rows for leaf in leaves):
        raise refusal(f"{function.__name__} over the ragged axis")
    args, kwargs = tree_map_only(Jagged, lambda each: each.packed, (args, kwargs))
    return x.holding(function(*args, **kwargs))


@_handles(" ".join(_ALONG))
def along_even_axis(function: Function, first: Any, *args: Any, **kwargs: Any) -> Any:
    name, x = function.__name__, tree_leaves(first)[0]
    position, default = _ALONG[name]
    adds_axis = name in ("unsqueeze", "stack")
    dim = args[position] if len(args) > position else kwargs.pop("dim", default)
    dim %= x.ndim + adds_axis
    if name == "select" and dim == 0:
        return row(x, args[1] if args[1:] else kwargs["index"])
    if dim == 0 or (dim == x.ragged and not adds_axis):
        raise refusal(f"{name} along the {'ragged' if dim else 'batch'} axis")
    if len(args) > position:
        args = (*args[:position], dim - 1, *args[position + 1 :])
    else:
        kwargs["dim"] = dim - 1
    result = function(tree_map_only(Jagged, lambda each: each.packed, first), *args, **kwargs)
    return _rewrapped(x, result, is_before=dim <= x.ragged)


def _rewrapped(x: Jagged, result: Any, is_before: bool) -> Any:
    """Axes that were added or removed before the ragged one have moved it."""

    def wrap(packed: Tensor) -> Jagged:
        return x.holding(packed, x.ragged + (packed.ndim - x.packed.ndim) * is_before)

    return tree_map_only(Tensor, wrap, result)


def row(x: Jagged, index: int) -> Tensor:
    places = torch.arange(x.rows.lengths[index].item(), device=x.device)
    return x.packed.index_select(x.ragged - 1, places + x.rows.offsets[:-1][index])


@_handles("unbind")
def every_row(function: Function, x: Jagged, dim: int = 0) -> tuple[Tensor, ...]:
    if dim % x.ndim:
        raise refusal("unbind of an axis other than the batch")
    return tuple(row(x, index) for index in range(x.size(0)))


@_handles("__getitem__")
def indexed(function: Function, x: Jagged, key: Any) -> Tensor | Jagged:
    first, *rest = key if isinstance(key, tuple) else (key,)
    if isinstance(first, int):
        return row(x, first)[tuple(rest)]
    if first is ... and len([k for k in rest if k is not None]) < x.ndim - x.ragged:
        return x.holding(x.packed[key])
    whole = [first, *rest, *[slice(None)] * x.ragged][: x.ragged + 1]
    if not all(isinstance(k, slice) and k == slice(None) for k in whole):
        raise refusal("Indexing the batch or the ragged axis like this")
    return x.holding(x.packed[tuple(rest)])


@_handles("transpose permute")
def reordered(function: Function, x: Jagged, *args: Any, **kwargs: Any) -> Jagged:
    order = [dim % x.ndim for dim in tree_leaves((args, kwargs))]
    if function.__name__ == "transpose":
        swapped = dict(zip(order, order[::-1], strict=True))
        order = [swapped.get(dim, dim) for dim in range(x.ndim)]
    if order[0]:
        raise refusal("Moving the batch axis")
    return x.holding(x.packed.permute([dim - 1 for dim in order[1:]]), order.index(x.ragged))


@_handles("view reshape expand")
def reshaped(function: Function, x: Jagged, *args: Any, **kwargs: Any) -> Jagged:
    _, *sizes = tree_leaves((args, kwargs))
    sizes[x.ragged - 1] = x.packed.shape[x.ragged - 1]
    if function.__name__ == "expand":
        return x.holding(x.packed.expand(sizes))
    rest = math.prod(x.packed.shape[x.ragged :])  # -1 would be ambiguous if there are no values
    given = math.prod(n for n in sizes[x.ragged :] if not known(n == -1))
    return x.holding(x.packed.reshape([rest // given if known(n == -1) else n for n in sizes]))


@_handles("flatten")
def flattened(function: Function, x: Jagged, start_dim: int = 0, end_dim: int = -1) -> Jagged:
    start, end = start_dim % x.ndim, end_dim % x.ndim
    if start == 0 or start <= x.ragged <= end:
        raise refusal("Flattening the batch or the ragged axis")
    return _rewrapped(x, x.packed.flatten(start - 1, end - 1), is_before=end < x.ragged)


def _neutral(name: str, dtype: torch.dtype) -> float:
    """What PyTorch pads with for a reduction, and so gives for an empty row."""
    if not name.endswith(("max", "min")):
        return int(name in ("prod", "all"))
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min if name.endswith("max") else limits.max


@_handles("sum mean prod any all amax amin max min argmax argmin")
def reduced(
    function: Function, x: Jagged, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    name = function.__name__
    if isinstance(dim, (Tensor, Jagged)):
        return elementwise(function, x, dim)
    dims = [each % x.ndim for each in tree_leaves(dim) if each is not None]
    if not dims:
        return function(x.packed, **kwargs)
    if dims == [x.ragged]:
        padded = x.padded(_neutral(name, x.dtype))
        if name != "mean":
            return function(padded, dim, keepdim, **kwargs)
        total = padded.sum(dim, keepdim, **kwargs)
        return total / x.rows.lengths.view(-1, *[1] * (total.ndim - 1))
    if (0 in dims) != (x.ragged in dims):
        raise refusal(f"{name} over these axes")
    inner = [each - 1 for each in dims if each]
    result = function(x.packed, inner[0] if isinstance(dim, int) else inner, keepdim, **kwargs)
    if 0 in dims:
        return result.unsqueeze(0) if keepdim else result
    ragged = x.ragged - (0 if keepdim else sum(each < x.ragged for each in dims))
    return tree_map_only(Tensor, lambda packed: x.holding(packed, ragged), result)


@_handles("softmax log_softmax")
def normalized(function: Function, x: Jagged, dim: int, *args: Any, **kwargs: Any) -> Jagged:
    if dim % x.ndim != x.ragged:
        return x.holding(function(x.packed, dim % x.ndim - 1, *args, **kwargs))
    x.rows.max_seqlen = x.rows.longest
    return x.unpadded(function(x.padded(-INF), dim, *args, **kwargs))


@_handles("matmul bmm __matmul__ __rmatmul__")
def multiplied(function: Function, a: Tensor | Jagged, b: Tensor | Jagged) -> Tensor | Jagged:
    a, b = (b, a) if function.__name__ == "__rmatmul__" else (a, b)
    if isinstance(a, Jagged) and isinstance(b, Tensor) and b.ndim <= 2 and a.ragged < a.ndim - 1:
        return a.holding(a.packed @ b)
    product = torch.matmul(*tree_map_only(Jagged, lambda x: x.padded(0), (a, b)))
    pairs = ((a, 1), (b, 2))  # each with the axis, from the end, that is summed over
    left = [x for x, summed in pairs if isinstance(x, Jagged) and x.ndim - x.ragged != summed]
    if len({x.ragged for x in left}) > 1:
        raise refusal("A product with two ragged axes")
    return left[0].unpadded(product) if left else product


@_handles("scaled_dot_product_attention")
def attended(
    function: Function,
    query: Jagged,
    key: Jagged,
    value: Jagged,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Jagged:
    if attn_mask is not None or any(x.ragged != x.ndim - 2 for x in (query, key, value)):
        raise refusal("Attention with a mask, or along an axis that is not ragged,")
    q, k, v = query.padded(0), key.padded(0), value.padded(0, key.rows.width)
    mask = key.rows.present(key.rows.width)[:, *[None] * (q.ndim - 2)]
    if is_causal:
        rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
        mask = mask & (columns <= rows.unsqueeze(1))
    return query.unpadded(function(q, k, v, mask, dropout_p, **options))


@_handles("to_padded_tensor nested_to_padded_tensor")
def padded(
    function: Function, x: Jagged, padding: float, output_size: Sequence[int] | None = None
) -> Tensor:
    """Where PyTorch doesn't know the longest row, it pads to the number of all values."""
    width = x.packed.shape[0] if x.rows.max_seqlen is None else x.rows.max_seqlen
    return x.padded(padding, output_size[x.ragged] if output_size else width)


@_handles("embedding_bag")
def bagged(function: Function, ids: Jagged, weight: Tensor, **options: Any) -> Tensor:
    options = tree_map_only(Jagged, Jagged.values, options)
    options |= {"offsets": ids.offsets(), "include_last_offset": True}
    return function(ids.values(), weight, **options)
