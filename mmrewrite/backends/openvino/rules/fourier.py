"""Long Fourier transforms on OpenVINO, which is accurate only if the length is a power of two."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.onnx.builder import Value, arange, constant, maximum, minimum, stack
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import attribute, scalar
from mmrewrite.rules.graph import node_rule
from mmrewrite.rules.operators.common import along, bit_length

SHORT = 512  # up to this length, its own sum of n² terms is accurate enough


def _times(a: Value, b: Value) -> Value:
    (p, q), (r, s) = ((z.take(-1, 0), z.take(-1, 1)) for z in (a, b))
    return stack([p * r - q * s, p * s + q * r], -1)


def _chirp(j: Value, n: Value, sign: int, x: Value) -> Value:
    """exp(sign i pi j² / n) along axis 1. j² mod 2n is taken digit by digit, to fit in 32 bits."""
    square = j * (j / 2**14) % (2 * n)
    for digit in (j / 2**7 % 2**7, j % 2**7):
        square = (square * 2**7 + j * digit) % (2 * n)
    angle = along(square.to(x.dtype) / n.to(x.dtype) * (sign * math.pi), 1, x.ndim - 1)
    return stack([angle.cos(), angle.sin()], -1).unsqueeze(0)


@node_rule("DFT", backend="openvino", order=905)
def transforms_by_convolution(
    g: NodeBuilder, x: Value, length: Value | None = None, axis: Value | None = None
) -> Any:
    """Bluestein's: jk = (j² + k² - (k - j)²) / 2 makes a DFT a convolution, of any longer length.

    It follows `plain_transforms`, which has left two-sided DFTs along axis 1.
    """
    fixed = x.ndim and (x.dims[1] if length is None else scalar(length.onnx))
    is_accurate = fixed is not None and (fixed <= SHORT or int(fixed).bit_count() == 1)
    if is_accurate or attribute(g.replaced, "onesided") or x.dtype is torch.float16:
        return None
    n = constant(x.size(1) if length is None else length.reshape(), torch.int64)
    m = constant([2**k for k in range(31)]).take(0, bit_length(maximum(2 * n - 2, 1)))
    sign, j = 1 if attribute(g.replaced, "inverse") else -1, arange(m)
    chirp, kernel = (
        _chirp(minimum(j, n), n, sign, x),
        _chirp(minimum(minimum(j, m - j), n), n, -sign, x),
    )
    x = x.pad(-1, 0, 1).slice(-1, 0, 2).slice(1, 0, n)
    signal = _times(x.pad(1, 0, m - x.size(1)), chirp)
    spectra = (g.again(z, None, axis, inverse=0) for z in (signal, kernel))
    y = _times(g.again(_times(*spectra), None, axis, inverse=1), chirp).slice(1, 0, n)
    return y / n.to(y.dtype) if sign > 0 else y
