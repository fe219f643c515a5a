"""Compute as another correct runtime might: round otherwise, and order ties otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.quantization.requantizing import run_disturbed
from mmrewrite.torch_compat.tracing import storage_of
from mmrewrite.torch_compat.watching import Call, dense_tensors

# Operators that only move, select or compare values, and so never round.
_EXACT = {
    "_local_scalar_dense", "_to_copy", "_unique2", "_unsafe_index", "_unsafe_view", "abs", "all",
    "amax", "amin", "aminmax", "any", "argmax", "argmin", "bucketize", "cat", "ceil", "clamp",
    "clamp_max", "clamp_min", "clone", "constant_pad_nd", "copy", "copysign", "count_nonzero",
    "cummax", "cummin", "embedding", "eq", "equal", "fill", "flip", "floor", "full", "full_like",
    "gather", "ge", "gt", "hardtanh", "heaviside", "index", "index_copy", "index_fill",
    "index_select", "isin", "le", "lift_fresh_copy", "lt", "masked_fill", "masked_scatter",
    "masked_select", "max", "max_pool2d_with_indices", "maximum", "min", "minimum", "ne", "neg",
    "new_full", "nonzero", "ones_like", "relu", "repeat", "roll", "round", "scalar_tensor",
    "scatter", "searchsorted", "sign", "sort", "stack", "threshold", "tril", "triu", "trunc",
    "unique_consecutive", "unique_dim", "upsample_nearest1d", "upsample_nearest2d",
    "upsample_nearest3d", "where", "zeros_like",
}  # fmt: skip
# These round once. Any other operator also rounds inside, which is like an error in its operands.
_ROUND_ONCE = {"add", "div", "mul", "reciprocal", "rsub", "sqrt", "sub"}
_SUMS = {"cumsum", "index_add", "index_put", "scatter_add", "sum"}
# The place of the first factor. In inference mode, linear, matmul and conv2d are seen whole.
FIRST_FACTOR = {"mm": 0, "bmm": 0, "linear": 0, "matmul": 0, "addmm": 1, "baddbmm": 1}
FIRST_FACTOR |= dict.fromkeys(("convolution", "conv1d", "conv2d", "conv3d"), 0)
# Runtimes approximate these to an absolute error. Each has the middle of its range.
_BOUNDED = {"sigmoid": 0.5, "tanh": 0.0, "erf": 0.0}
_GATED = {"celu", "elu", "gelu", "hardsigmoid", "hardswish", "mish", "silu", "softplus"}
_SORTING = ("argsort", "sort", "topk")
_EPSILON = torch.finfo(torch.float32).eps
_POOL = 2**16 + 1  # random numbers that are drawn, and then repeated


class Noise:
    """Runs an operator call so that each inexact result is off by up to `ulps` in the last place.

    A round number, such as 0.5 or 3, is taken to have been computed exactly.
    """

    def __init__(self, ulps: float, seed: int):
        self.ulps, self.generator = ulps, torch.Generator().manual_seed(seed)
        self.has_sorted = False
        self._is_precise = seed % 4 == 2  # a runtime may also be more precise than PyTorch
        self._pool = (torch.rand(_POOL, generator=self.generator) * 2 - 1).repeat(2)

    def __call__(self, call: Call) -> Any:
        name, tensors = call.name, call.tensors
        if name == "quantize_per_tensor" or any(tensor.is_quantized for tensor in tensors):
            return run_disturbed(call, self.ulps * _EPSILON, self.generator)
        self.has_sorted |= name in _SORTING
        if name in _OPEN_ORDER:
            with contextlib.suppress(RuntimeError, IndexError):  # an unusual form runs as it is
                if (result := _OPEN_ORDER[name](call, self._order)) is not None:
                    return result
        if name in _EXACT or call.operator.is_view or "empty" in name:
            return call.run()
        result = (call if call.writes else self._with_other_operands(call)).run()
        if self._is_precise and _is_pointwise(call) and name not in _ROUND_ONCE and not call.writes:
            with contextlib.suppress(RuntimeError, AttributeError):  # it has several results
                result.copy_(call.mapped(_in_float64).run())
        given = set() if call.writes else set(map(storage_of, tensors))
        for tensor in dense_tensors(result):
            if storage_of(tensor) not in given and _can_round(tensor):  # it may alias a weight
                with contextlib.suppress(RuntimeError):  # its elements may share memory
                    tensor.add_(self._error_of(call, tensor))
        if name in ("linalg_cholesky_ex", "linalg_inv_ex"):  # what a failure leaves is undefined
            result[0].masked_fill_(result[1][..., None, None] != 0, torch.nan)
        return result

    def disturbed(self, tensor: torch.Tensor) -> torch.Tensor:
        if not dense_tensors(tensor) or not _can_round(tensor):
            return tensor
        return self._error(tensor).masked_fill_(_is_round(tensor), 0).add_(tensor)

    def _with_other_operands(self, call: Call) -> Call:
        """A sum's error goes by its terms, and a decomposition's by its matrix's norm."""
        name, floats = call.name, list(filter(_can_round, call.tensors))
        if name in _ROUND_ONCE or not floats:
            return call
        if name in FIRST_FACTOR:
            floats = list(call.args[FIRST_FACTOR[name] :][:2])
        is_exact_if_round = name in (*_SUMS, *FIRST_FACTOR) or _is_pointwise(call)
        if is_exact_if_round and all(map(_is_all_round, floats)):
            return call
        if name in FIRST_FACTOR:
            floats = [min(floats, key=torch.numel)]

        def disturbed(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is each for each in floats):
                return tensor
            if _is_pointwise(call):
                return self.disturbed(tensor)
            if "linalg" in name:
                size = _magnitude(tensor).max().clamp(min=1e-20)
                return self._relative(tensor).mul_(size).add_(tensor)
            return self._error(tensor).add_(tensor)

        return call.mapped(disturbed)

    def _error_of(self, call: Call, result: torch.Tensor) -> torch.Tensor:
        name = call.name
        if "fft" in name:  # the error of a transform is spread over all its bins, empty or not
            return self._relative(result).mul_(_magnitude(result).square().mean().sqrt())
        error = self._error(result).masked_fill_(_is_round(result), 0)
        if name in _BOUNDED and not result.is_complex():
            error += (_BOUNDED[name] - result).sign_().mul_(self._relative(result).abs_()).div_(4)
        elif name in _GATED:
            reach = _magnitude(call.args[0])
            error += self._relative(result).mul_(reach + reach.sign()).div_(4)
        elif name == "glu" or "rnn" in name or "lstm" in name:  # gates inside one operator
            error += self._relative(result).mul_(_magnitude(call.args[0]).max().clamp(min=1) / 4)
        elif "upsample" in name and "nearest" not in name:  # positions are rounded too
            error *= max(16, *result.shape[2:], *call.args[0].shape[2:]) / 16
        return error

    def _error(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._relative(tensor).mul_(tensor).nan_to_num_(0, 0, 0)

    def _relative(self, like: torch.Tensor) -> torch.Tensor:
        count, kind = like.numel(), torch.finfo(like.dtype)
        start = int(torch.randint(_POOL, (), generator=self.generator))
        pool = self._pool[start : start + min(count, _POOL)]
        pool = torch.complex(pool, pool.flip(0)) if like.is_complex() else pool
        pool = (pool * (kind.eps * (self.ulps if kind.bits >= 32 else 1))).to(like)
        return (pool if count <= _POOL else pool.repeat(-(-count // _POOL))[:count]).view(
            like.shape
        )

    def _order(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        return torch.randperm(tensor.shape[dim], generator=self.generator).to(tensor.device)


def _can_round(tensor: torch.Tensor) -> bool:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return is_inexact and tensor.numel() > 0 and tensor.element_size() > 1


def _in_float64(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype is torch.float32 else tensor


def _is_pointwise(call: Call) -> bool:
    return torch.Tag.pointwise in call.operator.tags


def _magnitude(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.abs().nan_to_num_(0, 0)


def _is_round(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return _is_round(tensor.real) & _is_round(tensor.imag)
    if tensor.dtype is torch.float32:  # as below, with fewer copies
        return (tensor.resolve_neg().view(torch.int32) & 0xFFFF).logical_not()
    return tensor == (tensor.bfloat16() if tensor.element_size() >= 4 else tensor.round())


def _is_all_round(tensor: torch.Tensor) -> bool:
    corner = tensor[(slice(4),) * tensor.dim()]
    return bool(_is_round(corner).all()) and bool(_is_round(tensor).all())


Order = Callable[[torch.Tensor, int], torch.Tensor]


def ties_by_index(call: Call) -> Any:
    """Run a call without noise, and put the first of equal values first, as ONNX does."""
    named = call.named if call.name in _SORTING and not call.writes else {}
    if not isinstance(named.get("dim"), int) or not named["self"].dim():
        return call.run()
    x, dim = named["self"], named["dim"]
    found = x.sort(dim=dim, descending=named.get("largest", named.get("descending")), stable=True)
    values, places = (each.narrow(dim, 0, named.get("k", x.shape[dim])) for each in found)
    return places if call.name == "argsort" else (values.contiguous(), places.contiguous())


def _selection(call: Call, order_of: Order) -> Any:
    """Which of equal values comes first is open, unless a sort is stable."""
    named = call.named
    x, dim = named["self"], named.get("dim")
    if dim is None or not x.dim() or named.get("stable") or call.writes:
        return call.run()
    order = order_of(x, dim)
    result = call.with_arguments(self=x.index_select(dim, order)).run()
    return order[result] if call.name == "argsort" else (result[0], order[result[1]])


def _suppression(call: Call, order_of: Order) -> Any:
    boxes, scores, *rest = call.args
    order = order_of(boxes, 0)
    return order[call.operator(boxes[order], scores[order], *rest, **call.kwargs)]


def _assignment(call: Call, order_of: Order) -> Any:
    """Which of several writes to one place stays is open."""
    named = call.named
    source = "src" if "src" in named else "source"
    if source not in named or not named["index"].dim() or not named[source].dim():
        return None
    dim, values = named["dim"], named[source]
    index_dim = dim if source == "src" else 0
    order = order_of(named["index"], index_dim)
    index = named["index"].index_select(index_dim, order)
    return call.with_arguments(index=index, **{source: values.index_select(dim, order)}).run()


def _indexed_assignment(call: Call, order_of: Order) -> Any:
    named = call.named
    x, indices = named["self"], named["indices"]
    if named["accumulate"]:
        return None
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    places = torch.ops.aten.index.Tensor(places, indices)
    values = named["values"].to(x.device)
    values = values.reshape(values.shape[max(values.dim() - places.dim(), 0) :])
    places, values = places.flatten(), values.expand(places.shape).flatten()
    order = order_of(places, 0)
    result = x.flatten().index_copy(0, places[order], values[order]).view(x.shape)
    return x.copy_(result) if call.writes else result


_OPEN_ORDER: dict[str, Callable[[Call, Order], Any]] = {
    **dict.fromkeys(
        ("argsort", "kthvalue", "median", "mode", "nanmedian", "sort", "topk"), _selection
    ),
    **dict.fromkeys(("scatter", "index_copy"), _assignment),
    "index_put": _indexed_assignment,
    "nms": _suppression,
}
