"""Tensors whose length is a dynamic size. These operators take plain ints, which would fix it."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.internals.stand_ins import is_traced
from mmrewrite.rules.operators.common import capture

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
