"""`.data`, and weights that `forward` replaces or casts."""

from __future__ import annotations

import math
from typing import Any

import torch

from mmrewrite.capture.control_flow.runtime.session import SESSION
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.capture.state.indexing import overwrite
from mmrewrite.capture.weights import fixed_value
from mmrewrite.rules.operators.common import capture, known
from mmrewrite.torch_compat.fake_kernels import is_fake, is_tracing_model, rebind
from mmrewrite.torch_compat.tracing import storage_of

_TO_PYTHON = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")


@capture(" ".join(f"torch.Tensor.{name}" for name in _TO_PYTHON))
def value_of_weights(origin: Any, x: torch.Tensor) -> Any:
    """What Python reads from the weights alone, such as a flag, is known at export."""
    if (value := fixed_value(x)) is None:
        return NotImplemented
    with untraced():
        return origin(value)


@capture("torch.Tensor.data")
def data_as_detach(origin: Any, x: torch.Tensor) -> Any:
    """The tracer doesn't see `.data` being read, and takes the result for a constant."""
    return x.detach() if is_tracing_model() else NotImplemented


@capture("torch.Tensor.data.__set__")
def assign_data_in_graph(origin: Any, x: torch.Tensor, value: torch.Tensor) -> Any:
    """Nor does it see `.data` being assigned, and would go on with the old values."""
    return _assign(x, value) if is_tracing_model() else NotImplemented


@capture("torch.utils.swap_tensors")
def cast_weight_in_graph(origin: Any, t1: torch.Tensor, t2: torch.Tensor) -> Any:
    """`Module.to` and the like swap each parameter with its cast, which a traced one forbids."""
    if not is_tracing_model():
        return NotImplemented
    first = t1.detach()
    _assign(t1, t2)
    return _assign(t2, first)


@capture("torch.Tensor.resize_ torch.Tensor.resize_as_")
def resize_in_graph(origin: Any, x: torch.Tensor, *sizes: Any, **options: Any) -> Any:
    """The elements that this adds are undefined in PyTorch, and zero here."""
    if not is_tracing_model() or not is_fake(x) or not sizes or options or not x.is_contiguous():
        return NotImplemented
    shape = getattr(sizes[0], "shape", sizes[0] if isinstance(sizes[0], (list, tuple)) else sizes)
    flat, count = x.view(-1), math.prod(shape)
    if not known(count <= x.numel()):
        flat = torch.cat([flat, flat.new_zeros(count)])
    _assign(x, flat.narrow(0, 0, count).view(shape))
    return x


def _assign(x: torch.Tensor, value: torch.Tensor) -> None:
    """A branch or loop hands out what it writes in place, and forgets any other change."""
    if _is_same_view(x, value):
        return
    session = SESSION.get()
    may_change = is_fake(x) or (x.dtype, x.shape) == (value.dtype, value.shape)
    if may_change and not (session and session.recording.depth):
        rebind(x, value.detach())
    else:
        overwrite(x, value)


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if storage_of(a) != storage_of(b) or (a.dtype, a.ndim) != (b.dtype, b.ndim):
        return False
    first, second = ((*each.shape, *each.stride(), each.storage_offset()) for each in (a, b))
    return all(known(m == n) for m, n in zip(first, second, strict=True))
