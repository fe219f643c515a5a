"""PyTorch's operators in the forms that pnnx has layers for, on tensors of at most four axes.

Each takes its node, for the shapes, and the arguments. A value of more axes is held in some tensor
of four or fewer that has its elements in the same order.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch.fx import Node

MOST_AXES = 4

_SHAPES = "mmrewrite_shapes"
_CONSTANT = "mmrewrite_constant"
_ELEMENTWISE = {"add", "sub", "mul", "div", "maximum", "minimum", "pow"}

Layer = Callable[..., Any]
LAYERS: dict[str, Layer] = {}


def _layer(names: str) -> Callable[[Layer], Layer]:
    def register(function: Layer) -> Layer:
        LAYERS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def name_of(node: Node) -> str:
    """The operator's name, whether or not it works in place."""
    return str(getattr(node.target, "overloadpacket", "")).removeprefix("aten.").rstrip("_")


def keep_shape(node: Node, value: Any, is_constant: bool) -> None:
    """Under the tracer, a fake tensor's shape can't be read."""
    node.meta[_CONSTANT] = is_constant
    parts = value if isinstance(value, (list, tuple)) else [value]
    node.meta[_SHAPES] = [list(getattr(part, "shape", ())) for part in parts]


def shape_of(node: Any) -> list[int]:
    return list(node.meta[_SHAPES][0])


def _has_batched_constant(node: Node) -> bool:
    """pnnx stores a constant without a batch, so it is right only where the first axis is 1."""
    shapes = [shape_of(each) for each in node.all_input_nodes if each.meta[_CONSTANT]]
    return any(len(own) == len(shape_of(node)) > 1 and own[0] > 1 for own in shapes)


def _one_row(node: Any, x: Any) -> Any:
    """A constant that is the same all along its first axis, as one row to broadcast."""
    return x[:1] if node.meta[_CONSTANT] and x.ndim and bool((x == x[:1]).all()) else x


def _around(shape: Sequence[int], dim: int) -> list[int]:
    dim %= len(shape)
    return [math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])]


def _crop(x: Any, dim: int, start: int, length: int) -> Any:
    return torch.ops.aten.slice(x, dim % x.ndim, start, start + length)


@_layer("view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze")
@_layer("contiguous clone alias detach dropout feature_dropout")
def _same_elements(node: Node, x: Any, *_: Any, **__: Any) -> Any:
    return x


@_layer("to _to_copy type_as")
def _cast(node: Node, x: Any, *_: Any, **__: Any) -> Any:
    return x if x.dtype == node.meta["val"].dtype else NotImplemented


@_layer("expand expand_as")
def _expand(node: Node, x: Any, *_: Any) -> Any:
    return x if shape_of(node) == shape_of(node.args[0]) else NotImplemented


@_layer("transpose swapaxes swapdims mT t")
def _transpose(node: Node, x: Any, first: int = 0, second: int = -1) -> Any:
    order = list(range(len(shape_of(node))))
    first = -2 if name_of(node) == "mT" else first
    order[first], order[second] = order[second], order[first]
    return _permute(node, x, order)


@_layer("permute")
def _permute(node: Node, x: Any, order: Sequence[int]) -> Any:
    """Any order is reached by swapping neighbouring runs of axes: (a, b, c, d) to (a, c, b, d)."""
    shape = shape_of(node.args[0])
    if len(shape) <= MOST_AXES:
        return x.permute(*order)
    now = [axis for axis in range(len(shape)) if shape[axis] != 1]
    wanted = [axis % len(shape) for axis in order if shape[axis] != 1]
    for place in range(len(now)):
        start = end = now.index(wanted[place])
        while end < len(now) and now[end] == wanted[place + end - start]:
            end += 1
        if start != place:
            runs = [now[:place], now[place:start], now[start:end], now[end:]]
            x = x.reshape([math.prod(shape[axis] for axis in run) for run in runs])
            x, now = x.permute(0, 2, 1, 3), [*runs[0], *runs[2], *runs[1], *runs[3]]
    return x


@_layer("select")
def _select(node: Node, x: Any, dim: int, index: int) -> Any:
    index %= shape_of(node.args[0])[dim]
    return _slice(node, x, dim, index, index + 1)


@_layer("narrow")
def _narrow(node: Node, x: Any, dim: int, start: int, length: int) -> Any:
    start %= shape_of(node.args[0])[dim]
    return _slice(node, x, dim, start, start + length)


@_layer("slice")
def _slice(node: Node, x: Any, dim: int = 0, start: Any = 0, end: Any = None, step: int = 1) -> Any:
    """x[s::k] = the first of each k elements from s on. ncnn's Crop has no step."""
    shape = shape_of(node.args[0])
    taken = range(shape[dim])[start:end:step]
    if len(taken) == shape[dim]:
        return x
    if step == 1 and len(shape) <= MOST_AXES and dim % len(shape):
        return _crop(x, dim, taken.start, len(taken))
    before, size, after = _around(shape, dim)
    x, first, length = x.reshape(1, before, size, after), taken.start, len(taken) * step
    if step == 1:
        return _crop(x, 2, first, length)
    x = F.pad(x, (0, 0, 0, first + length - size)) if first + length > size else x
    x = _crop(x, 2, first, length) if first or length < size else x
    return _crop(x.reshape(1, before * len(taken), step, after), 2, 0, 1)


@_layer("unbind split split_with_sizes chunk")
def _split(node: Node, x: Any, *args: Any, dim: int = 0) -> Any:
    unbinds = name_of(node) == "unbind"
    dim = args[-1] if len(args) == (1 if unbinds else 2) else dim
    sizes = [1 if unbinds else shape[dim] for shape in node.meta[_SHAPES]]
    ends = itertools.accumulate(sizes)
    return [_slice(node, x, dim, end - size, end) for size, end in zip(sizes, ends, strict=True)]


@_layer("cat")
def _cat(node: Node, parts: Sequence[Any], dim: int = 0) -> Any:
    shape, sources = shape_of(node), cast(list[Node], node.args[0])
    if len(shape) > MOST_AXES:
        shapes = (_around(shape_of(each), dim) for each in sources)
        return torch.cat([x.reshape(1, *own) for x, own in zip(parts, shapes, strict=True)], 2)
    if not _has_batched_constant(node) or not dim % len(shape):
        return NotImplemented
    padded, start = [], 0  # as a sum, since a constant can be broadcast but not joined to a batch
    for x, each in zip(parts, sources, strict=True):
        end = start + shape_of(each)[dim]
        pads = (0, 0) * (len(shape) - 1 - dim % len(shape)) + (start, shape[dim] - end)
        padded.append((each.meta[_CONSTANT], F.pad(_one_row(each, x), pads)))
        start = end
    return functools.reduce(torch.add, (x for _, x in sorted(padded, key=lambda pair: pair[0])))


@_layer("roll")
def _roll(node: Node, x: Any, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """pnnx cuts an empty piece for a shift of 0, which ncnn can't hold."""
    shape = shape_of(node)
    if not dims or len(shape) > MOST_AXES:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % shape[dim]:
            x = torch.cat([_crop(x, dim, cut, shape[dim] - cut), _crop(x, dim, 0, cut)], dim)
    return x


@_layer("softmax _softmax")
def _softmax(node: Node, x: Any, dim: int, *_: Any) -> Any:
    if len(shape_of(node)) <= MOST_AXES:
        return x.softmax(dim)
    return x.reshape(1, *_around(shape_of(node), dim)).softmax(2)


@_layer("linalg_vector_norm")
def _norm(node: Node, x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if order != 2 or dim is None or len(shape_of(node.args[0])) > MOST_AXES:
        return NotImplemented
    return (x * x).sum(dim, keepdim).sqrt()


@_layer("addcmul")
def _addcmul(node: Node, x: Any, a: Any, b: Any, value: Any = 1) -> Any:
    if len(shape_of(node)) > MOST_AXES:
        return NotImplemented
    return x + (a * b if value == 1 else a * b * value)


@_layer("relu gelu silu sigmoid tanh exp log sqrt rsqrt abs neg hardtanh hardswish")
def _unary(node: Any, *args: Any, **kwargs: Any) -> Any:
    return node.target(*args, **kwargs)


@_layer("clamp_min")
def _clamp_min(node: Node, x: Any, least: Any) -> Any:
    return NotImplemented if torch.is_tensor(least) else x.clamp(min=least)


@_layer("_native_batch_norm_legit_no_training")
def _batch_norm(node: Node, x: Any, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    return [F.batch_norm(x, mean, var, weight, bias, False, *rest)]


def _elementwise(name: str, node: Node, a: Any, b: Any, **options: Any) -> Any:
    """Neighbouring axes that broadcast alike are one axis."""
    shape = shape_of(node)
    regroups = len(shape) > MOST_AXES or _has_batched_constant(node)
    if regroups and torch.is_tensor(a) and torch.is_tensor(b):
        shapes = [[1] * (len(shape) - len(own)) + own for own in map(shape_of, node.args[:2])]
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        grouped = itertools.groupby(axes, lambda axis: [own[axis] == 1 for own in shapes])
        runs = [list(run) for _, run in grouped]
        runs = [[], *runs] if len(runs) < MOST_AXES else runs
        a, b = (
            x.reshape([math.prod(own[axis] for axis in run) for run in runs])
            for x, own in zip((a, b), shapes, strict=True)
        )
    return getattr(torch, name)(a, b, **options)


LAYERS.update({name: functools.partial(_elementwise, name) for name in _ELEMENTWISE})
