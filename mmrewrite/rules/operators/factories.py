"""Tensors made from a dynamic size. These functions take plain numbers, which would fix it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from mmrewrite.capture.sizes.traced_arrays import TracedArray
from mmrewrite.rules.operators.common import capture
from mmrewrite.torch_compat.fake_kernels import is_traced

# a0 - a1 cos(t) + a2 cos(2 t)
_COSINE_WINDOWS = {
    "hann_window": (0.5, 0.5, 0.0),
    "hamming_window": (0.54, 0.46, 0.0),
    "blackman_window": (0.42, 0.5, 0.08),
}


def _counter(count: Any, options: dict[str, Any]) -> torch.Tensor:
    return torch.arange(count, device=options.get("device")).double()


def _finished(values: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    return values.to(options.get("dtype") or torch.get_default_dtype())


@capture("torch.linspace")
def linspace_any_length(origin: Any, start: Any, end: Any, steps: Any, **options: Any) -> Any:
    steps = steps.item() if torch.is_tensor(steps) and is_traced(steps) else steps
    numbers = [value for value in (start, end, steps) if not isinstance(value, torch.Tensor)]
    if not is_traced(numbers):
        return NotImplemented
    k = _counter(steps, options)
    return _finished(k * (end - start) / torch.sym_max(steps - 1, 1) + start, options)


@capture("torch.fft.fftfreq torch.fft.rfftfreq")
def frequencies_any_length(origin: Any, n: Any, d: Any = 1.0, **options: Any) -> Any:
    if not is_traced(n):
        return NotImplemented
    if "rfft" in origin.__name__:
        return _finished(_counter(n // 2 + 1, options) / n / d, options)
    k = _counter(n, options)
    return _finished(torch.where(2 * k < n, k, k - n) / n / d, options)


@capture(" ".join(f"torch.{name}" for name in _COSINE_WINDOWS))
def window_any_length(
    origin: Any, window_length: Any, periodic: bool = True, *rest: Any, **options: Any
) -> Any:
    if not is_traced(window_length) or rest or {"alpha", "beta"} & set(options):
        return NotImplemented
    k = _counter(window_length, options)
    t = k * (2 * math.pi) / torch.sym_max(window_length - (not periodic), 1)
    a0, a1, a2 = _COSINE_WINDOWS[origin.__name__]
    window = a0 - a1 * t.cos() + a2 * (2 * t).cos()
    return _finished(torch.where(torch.zeros_like(k) + window_length == 1, 1, window), options)


@capture("torch.triu_indices torch.tril_indices")
def triangle_any_size(origin: Any, row: Any, col: Any, offset: int = 0, **options: Any) -> Any:
    if not is_traced(row, col):
        return NotImplemented
    above = torch.arange(col) - torch.arange(row).unsqueeze(1)
    inside = above >= offset if "triu" in origin.__name__ else above <= offset
    return inside.nonzero().mT.to(options.get("device"), options.get("dtype") or torch.int64)


@capture("torch.bartlett_window torch.kaiser_window")
def tapered_any_length(
    origin: Any, length: Any, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Any:
    if not is_traced(length):
        return NotImplemented
    k = _counter(length, options)
    t = torch.where(torch.zeros_like(k) + length == 1, 0, 2 * k / (length - (not periodic)) - 1)
    if "bartlett" in origin.__name__:
        return _finished(1 - t.abs(), options)
    return _finished((beta * (1 - t * t).sqrt()).i0() / torch.full_like(t, beta).i0(), options)


@capture("torch.logspace")
def logspace_any_length(
    origin: Any, start: Any, end: Any, steps: Any, base: float = 10.0, **options: Any
) -> Any:
    if not is_traced(steps):
        return NotImplemented
    return _finished(base ** torch.linspace(start, end, steps, dtype=torch.float64), options)


def _stacked(data: Any, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(data, (list, tuple)):
        return torch.stack([_stacked(item, dtype) for item in data])
    return (
        data.reshape(()).to(dtype) if torch.is_tensor(data) else torch.full((), data, dtype=dtype)
    )


def _dtype_of(number: Any) -> torch.dtype:
    if torch.is_tensor(number):
        return number.dtype
    return torch.int64 if isinstance(number, (int, torch.SymInt)) else torch.get_default_dtype()


def _numbers_in(data: Any) -> list[Any]:
    return (
        [n for item in data for n in _numbers_in(item)]
        if isinstance(data, (list, tuple))
        else [data]
    )


@capture("torch.tensor torch.as_tensor torch.asarray torch.Tensor.new_tensor")
def tensor_of_traced_numbers(origin: Any, *args: Any, **options: Any) -> Any:
    """A tensor of sizes, as in `x.new_tensor(x.shape[2:])`, or of a traced NumPy array."""
    if origin.__name__ == "new_tensor":
        options, args = {"dtype": args[0].dtype, "device": args[0].device} | options, args[1:]
    data, dtype = (*args, None)[0], args[1] if len(args) > 1 else options.get("dtype")
    if isinstance(data, TracedArray):
        return data.tensor.to(options.get("device"), dtype, copy=origin.__name__ == "tensor")
    numbers = _numbers_in(data)
    if origin.__name__ == "tensor" or torch.is_tensor(data) or not is_traced(numbers):
        return NotImplemented
    dtype = dtype or functools.reduce(torch.promote_types, map(_dtype_of, numbers))
    return _stacked(data, dtype).to(options.get("device"))
