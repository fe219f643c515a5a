"""Fourier transforms at dynamic lengths, and the inverse of the short-time transform."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.capture.sizes.derived_sizes import example_of
from mmrewrite.onnx.builder import Builder, Size, Value, arange, cat, constant, full
from mmrewrite.onnx.releases import Limits
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.common import aten, capture, is_dynamic, translation
from mmrewrite.rules.operators.complex_numbers import Complex
from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.fake_kernels import is_traced
from mmrewrite.torch_compat.operators import bind


def _window(window: Value | None, length: int | None, n_fft: int, dtype: torch.dtype) -> Value:
    """The window, centred in a frame of `n_fft` samples."""
    window = full([length or n_fft], 1, dtype) if window is None else window.to(dtype)
    spare = n_fft - window.size(0)
    return window.pad(0, spare // 2, spare - spare // 2)


def _frames(count: Size, hop: int, n_fft: int) -> Value:
    return (arange(count) * hop).unsqueeze(-1) + arange(n_fft)


def _both_halves(z: Value, dim: int, n: Size) -> Value:
    """The second half of a real signal's spectrum is the first, mirrored and conjugated."""
    mirrored = z.slice(dim, 1, n - n // 2).flip(dim) * constant([1, -1], z.dtype)
    return cat([z.slice(dim, 0, n // 2 + 1), mirrored], dim)


def _lacks_one_sided_inverse(call: OperatorCall) -> bool:
    return is_dynamic(call) or Limits.in_config(call.cfg).oldest.is_before("1.27")


@translation("_fft_c2r", when=_lacks_one_sided_inverse, numbers="complex", ir="onnx")
def inverse_real_transform(g: Builder, z: Value, dims: list[int], scaling: int, n: Size) -> Value:
    """Stock's one-sided inverse DFT gets the wrong length when that is dynamic.

    ONNX Runtime has none that is right before 1.27.
    """
    count = constant(math.prod([n, *(z.size(dim) for dim in dims[:-1])]), z.dtype)
    z = z.unsqueeze(0)  # DFT's first axis is the batch
    for dim in dims:
        z = _both_halves(z, dim + 1, n) if dim == dims[-1] else z
        z = g.op("DFT", z, axis=dim + 1, inverse=True)
    x = z.squeeze(0).take(-1, 0)
    return x if scaling == 2 else x * (count.sqrt() if scaling else count)


def _has_real_window(call: OperatorCall) -> bool:
    return call.window is None or not call.window.is_complex()


def _stft_shapes(
    x: Any,
    n_fft: int,
    hop: Any,
    _: Any,
    __: Any,
    ___: bool,
    onesided: Any,
    as_complex: Any,
    *rest: Any,
) -> torch.Tensor:
    bins = n_fft if onesided is False or x.is_complex() else n_fft // 2 + 1
    frames = (x.shape[-1] - n_fft) // (hop or n_fft // 4) + 1
    spectrum = x.new_empty((*x.shape[:-1], bins, frames), dtype=x.dtype.to_complex())
    wanted = x.is_complex() if as_complex is None else as_complex
    return spectrum if wanted else torch.view_as_real(spectrum)


def _is_beyond_stock(call: OperatorCall) -> bool:
    unusual = is_dynamic(call) or call.input.is_complex()
    return unusual and _has_real_window(call) and not call.align_to_window


@translation("stft.default", when=_is_beyond_stock, shapes=_stft_shapes, numbers="both")
def short_time_transform(
    g: Builder,
    x: Value,
    n_fft: int,
    hop: int | None,
    length: int | None,
    window: Value | None,
    normalized: bool,
    onesided: bool | None,
    *_: Any,
) -> Value:
    """Cut frames and transform them. Tracing PyTorch's own fixes the signal's length."""
    hop, onesided = hop or n_fft // 4, onesided is not False and not x.is_complex
    x = x if x.is_complex else x.unsqueeze(-1)
    frames = x.take(-2, _frames((x.size(-2) - n_fft) // hop + 1, hop, n_fft))
    window = _window(window, length, n_fft, x.dtype) * (n_fft**-0.5 if normalized else 1)
    frames = frames * window.unsqueeze(-1)
    return g.op("DFT", frames, axis=frames.ndim - 2, onesided=onesided).movedim(-2, -3)


def _istft_shapes(
    z: Any, n_fft: int, hop: Any, _: Any, __: Any, center: bool, *rest: Any
) -> torch.Tensor:
    length, as_complex = rest[-2:]
    whole = n_fft + (hop or n_fft // 4) * (z.shape[-1] - 1) - 2 * (n_fft // 2) * center
    dtype = z.dtype if as_complex else z.dtype.to_real()
    return z.new_empty((*z.shape[:-2], whole if length is None else length), dtype=dtype)


# aten's takes `length` as a plain int, which would fix a dynamic one.
_ISTFT = torch.library.custom_op(
    "mmrewrite::istft",
    aten.istft.default,
    mutates_args=(),
    schema="(Tensor self, int n_fft, int? hop_length, int? win_length, Tensor? window, "
    "bool center, bool normalized, bool? onesided, SymInt length, bool return_complex) -> Tensor",
)
_ISTFT.register_fake(_istft_shapes)


@capture("torch.fft.fft torch.fft.ifft torch.fft.rfft torch.fft.irfft")
def transform_of_computed_length(
    origin: Any, input: torch.Tensor, n: Any = None, dim: int = -1, norm: Any = None
) -> Any:
    """PyTorch asks whether to pad or to crop, which `n = 2 ** ceil(log2(t))` can't answer."""
    if not is_traced(n) or example_of(n) is not None:
        return NotImplemented
    assume(n >= 1)
    wanted = n // 2 + 1 if "irfft" in origin.__name__ else n
    x = input.movedim(dim, -1)
    x = torch.cat([x, x.new_zeros(*x.shape[:-1], 1)], -1)
    x = x.index_select(-1, torch.arange(wanted, device=x.device).clamp(max=input.shape[dim]))
    return origin(x, n, norm=norm).movedim(-1, dim)


@capture("torch.istft torch.Tensor.istft", ir="onnx")
def istft_to_dynamic_length(origin: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(aten.istft.default, args, {"self": kwargs.get("input"), **kwargs})
    if not is_traced(arguments["length"]):
        return NotImplemented
    return _ISTFT(*arguments.values())


@translation(
    "istft mmrewrite::istft", when=_has_real_window, shapes=_istft_shapes, numbers="complex"
)
def overlap_add(
    g: Builder,
    z: Value,
    n_fft: int,
    hop: int | None,
    window_length: int | None,
    window: Value | None,
    center: bool,
    normalized: bool,
    _: bool | None,
    length: Size | None,
    as_complex: bool,
) -> Value:
    """Invert each frame, add the windowed frames up, and divide by the sum of squared windows."""
    hop, (*batch, bins, count, _) = hop or n_fft // 4, z.shape
    z = z.movedim(-2, -3)
    z = z if bins == n_fft else _both_halves(z, -2, n_fft)
    frames = g.op("DFT", z, axis=z.ndim - 2, inverse=True)
    window, index = _window(window, window_length, n_fft, z.dtype), _frames(count, hop, n_fft)
    whole, start = n_fft + hop * (count - 1), n_fft // 2 if center else 0

    def added(pieces: Value, batch: list[Size]) -> Value:
        flat = pieces.flatten(-2)
        total = full([*batch, whole], 0, z.dtype)
        total = total.scatter(-1, index.flatten().expand_as(flat), flat, "add")
        return total.slice(-1, start, whole - start if length is None else start + length)

    def signal(part: int) -> Value:
        gain = window * n_fft**0.5 if normalized else window
        x = added(frames.take(-1, part) * gain, batch) / envelope
        return x if length is None else x.pad(-1, 0, length - x.size(-1))

    envelope = added((window * window).expand_as(index), [])
    return Complex(signal(0), signal(1)).packed() if as_complex else signal(0)
