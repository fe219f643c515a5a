"""What made-up values can do to a model: run for ever, ask for all memory, or overflow."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch

from mmrewrite.checking.saturation import has_saturated
from mmrewrite.torch_compat.watching import Call, dense_tensors

LARGEST = 2**26  # elements that values may ask for, unless the example needs as many
LEAST_CALLS = 5000
LEAST_SECONDS = 5.0

_SIZED_BY_NUMBERS = (
    *("arange", "constant_pad_nd", "empty", "expand", "eye", "full", "linspace", "new_", "ones"),
    *("rand", "repeat", "tri", "upsample", "zeros"),
)
_COMMON = ("_to_copy", "_unsafe_view", "addmm", "bmm", "cat", "convolution", "mean", "mm")
_POLES = ("div", "log", "pow", "reciprocal", "rsqrt")  # infinite at 0 without an overflow
_WRAPPING = ("add", "addmm", "bmm", "cumprod", "cumsum", "mm", "mul", "pow", "prod", "sub", "sum")
_ORDERING = ("max_pool", "adaptive_max_pool", "sort", "topk", "median", "kthvalue", "nms")


class Runaway(BaseException):
    """A probe was stopped. It is no `Exception`, so that the model's own handlers let it pass."""


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `Runaway` in this thread once the time is up, also in a loop of plain Python."""
    thread, done, lock = ctypes.c_ulong(threading.get_ident()), threading.Event(), threading.Lock()
    interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc

    def watch() -> None:
        if not done.wait(seconds):
            with lock:
                if not done.is_set():
                    interrupt(thread, ctypes.py_object(Runaway))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with lock:
            done.set()


class Guard:
    """Runs operator calls, but stops a probe before one that would hang or crash the process.

    `calls` and `elements` are the example's: how many calls it made, and its largest tensor.
    """

    def __init__(self, calls: int, elements: int):
        self.calls_left = max(LEAST_CALLS, 20 * calls)
        self.largest = max(LARGEST, 4 * elements)

    def __call__(self, call: Call) -> Any:
        self.calls_left -= 1
        if self.calls_left < 0:
            raise Runaway("it takes too many steps")
        if _is_harmless(call.operator):
            return call.run()
        if _elements_asked_for(call) > self.largest:
            raise Runaway("it needs too much memory")
        if not _is_safe(call):
            raise Runaway(f"{call.name} can't take it")
        return call.run()


@functools.cache
def _is_harmless(operator: Any) -> bool:
    """Whether no values can make it ask for much memory, or crash. Most calls are of this kind."""
    tags, name = operator.tags, Call(operator, (), {}).name
    is_plain = torch.Tag.pointwise in tags or operator.is_view or name in _COMMON
    is_special = name.startswith((*_SIZED_BY_NUMBERS, "_nested", "_sparse")) or "linalg" in name
    return operator.namespace == "aten" and is_plain and not is_special


def _elements_asked_for(call: Call) -> float:
    name, tensors = call.name, call.tensors
    if name in ("bincount", "repeat_interleave") and tensors and tensors[0].numel():
        return float(tensors[0].max() if name == "bincount" else tensors[0].double().sum())
    if name == "expand" and min(call.args[1], default=0) >= 0:
        return float(math.prod(call.args[1]))
    if name.startswith(_SIZED_BY_NUMBERS) and not call.writes:
        plain = call.mapped(lambda tensor: tensor.to("meta"))
        device = {"device": "meta"} if "device" in call.named else {}
        with contextlib.suppress(Exception):  # then the real call raises too, or reads values
            results = plain.operator(*plain.args, **{**plain.kwargs, **device})
            return max(math.prod(result.shape) for result in dense_tensors(results))
    return 0


def _is_safe(call: Call) -> bool:
    """Some kernels trust the indices and coordinates that they are given."""
    name, is_extension = call.name, call.operator.namespace != "aten"
    if name.startswith("_sparse_coo_tensor") and "indices" in (named := call.named):
        index = named["indices"]
        ends = index.new_tensor(named["size"][: len(index)])[:, None]
        return bool(((index >= 0) & (index < ends)).all())
    if name == "_pack_padded_sequence":
        padded, lengths, batch_first = call.args
        return bool((lengths <= padded.shape[int(batch_first)]).all())
    if (is_extension or "linalg" in name) and not all(map(_is_finite, call.tensors)):
        return False
    if is_extension and "roi_" in name:
        images, boxes = call.args[:2]
        in_batch = (boxes[:, 0] >= 0) & (boxes[:, 0] < len(images))
        return bool(in_batch.all()) and bool((boxes.abs() < 2**14).all())
    return not _has_broken_offsets(call)


def takes_offsets(call: Call) -> bool:
    """Whether the call cuts values into bags, or into the rows of a jagged tensor."""
    return call.name in (
        "_embedding_bag",
        "_embedding_bag_forward_only",
        "_nested_view_from_jagged",
    )


def run_unless_offsets_are_broken(call: Call) -> object:
    """Run a call, or raise `Runaway` if its offsets could crash the process."""
    if _has_broken_offsets(call):
        raise Runaway("its offsets don't ascend within its values")
    return call.run()


def _has_broken_offsets(call: Call) -> bool:
    if not takes_offsets(call):
        return False
    named = call.named
    values, offsets = named.get("indices", call.args[0]), named["offsets"]
    end = offsets.new_tensor([values.shape[named.get("ragged_idx", 1) - 1]])
    gaps = offsets.diff(prepend=offsets.new_zeros(1), append=end)
    return bool((gaps < 0).any() or (named.get("include_last_offset") and gaps[-1]))


def _is_finite(tensor: torch.Tensor) -> bool:
    return bool(tensor.isfinite().all())


class Overflows:
    """Runs operator calls. `reason` then says why no one result is right, if that is so."""

    reason: str | None = None

    def __call__(self, call: Call) -> Any:
        before = call.mapped(torch.clone) if call.writes and not self.reason else call
        result = call.run()
        if not self.reason and not call.operator.is_view and "empty" not in call.name:
            with contextlib.suppress(RuntimeError, TypeError):  # a dtype with few kernels
                self.reason = _undefined(before, dense_tensors(result))
        return result


def _undefined(call: Call, results: list[torch.Tensor]) -> str | None:
    name, operands = call.name, call.tensors
    if not operands or not results:
        return None
    result = results[0]
    if result.is_quantized:
        return f"{name} saturates on this processor" if has_saturated(call, result) else None
    whole = not (result.is_floating_point() or result.is_complex() or result.dtype is torch.bool)
    orders = name.startswith(_ORDERING) or (whole and name not in ("_to_copy", "count_nonzero"))
    if orders and any(bool(tensor.isnan().any()) for tensor in operands):
        return f"NaN reaches {name}"
    if whole and name in ("_to_copy", "copy", *_WRAPPING):
        casts = name not in _WRAPPING
        exact = operands[-1].double() if casts else call.mapped(torch.Tensor.double).run().double()
        kind = torch.iinfo(result.dtype)
        # Narrow integers wrap round by definition. A float that is too large for one doesn't.
        wraps = kind.bits < 32 and not operands[-1].is_floating_point()
        fits = wraps or bool(((exact > kind.min - 1.0) & (exact < kind.max + 1.0)).all())
        return None if fits else f"{name} overflows"
    numbers = [n for n in (*call.args, *call.kwargs.values()) if isinstance(n, float)]
    if _is_finite(result) or not all((*map(_is_finite, operands), *map(math.isfinite, numbers))):
        return None
    if name.startswith(_POLES) and any(bool((tensor == 0).any()) for tensor in operands):
        return None
    return f"{name} overflows" if bool(result.isinf().any()) else None
