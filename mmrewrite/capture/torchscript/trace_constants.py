"""Watch the TorchScript tracer for values that leave torch, which it fixes at the example's.

One that follows the inputs' data is refused. One that follows their sizes becomes an assumption.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mmrewrite.capture.locations import Line, at, current_line
from mmrewrite.capture.python.handlers import Handlers
from mmrewrite.capture.python.model_code import frames_from, is_model_file, model_caller
from mmrewrite.capture.python.python_watch import watching_call
from mmrewrite.capture.python.uses import is_cache_key, makes_text, only_reports, reads_a_table
from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.capture.torchscript import jit_trace
from mmrewrite.capture.torchscript.jit_trace import DATA, Provenance
from mmrewrite.errors import ExportError
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.runtime.signature import Sizes
from mmrewrite.torch_compat.patches import TorchPatch

_READERS = {
    "__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__", "__array__",
    "__dlpack__", "item", "tolist", "numpy", "is_nonzero", "equal", "allclose", "data_ptr",
    "__repr__", "__format__",
}  # fmt: skip
_CHECKS = ("_assert", "_check", "torch_compilable_check")
_RELAYS = ("torch.overrides", "torch._tensor", "mmrewrite.rewriters.interception", __name__)


@dataclass
class _Read:
    """A tensor's contents, or with `length` the size of its first axis, were handed to Python."""

    number: int | None
    how: str
    line: Line | None
    place: tuple[int, int]  # the frame and its instruction
    length: bool = False
    is_key: bool = False  # any one size may be singled out by it, which no probe would find


class Watcher(TorchFunctionMode):
    """Calls a model that is being traced. `dims` has each input's sizes, or names where dynamic."""

    def __init__(self, dims: Sequence[Sequence[Any]], sizes: Sizes):
        super().__init__()
        self.dims, self.sizes = dims, sizes
        self.assumptions: list[Assumption] = []
        self.opaque: list[Assumption] = []  # those among them of which only the axes are known
        self.handlers = Handlers()
        self._reads: list[_Read] = []
        self._warned: list[Any] = []
        self._replaced: set[Any] = set()

    def call(self, model: Any, tensors: Sequence[torch.Tensor]) -> Any:
        if not torch.jit.is_tracing():  # torch's exporter also runs a quantized model untraced
            return model(*tensors)
        inputs = dict(zip(map(jit_trace.value_number, tensors), self.dims, strict=True))
        self._reads = []
        self._replaced = set(_replaced_code() if torch.onnx.is_in_onnx_export() else ())
        with warnings.catch_warnings(record=True) as self._warned:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", torch.jit.TracerWarning)
            with contextlib.ExitStack() as undo:
                apply_patch(undo, TorchPatch.TRACED_SIZE_HASH, self._as_key)
                with jit_trace.beneath_other_modes(self), watching_call(self.handlers):
                    result = model(*tensors)
            self._conclude(jit_trace.provenances(inputs) if self._reads else {})
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, warned = getattr(func, "__name__", ""), kwargs or {}, len(self._warned)
        if name == "__get__" and func.__self__ is torch.Tensor.data:
            return args[0].detach()  # the tracer would take `.data` for a constant
        if name != "__index__" and self._reads and self._reads[-1].how == "__index__":
            self._forgive_arguments(_caller())
        self.handlers.note_operator(name, args)
        is_size = name == "__repr__" and jit_trace.sample_of_size(args[0]) is not None
        with jit_trace.surviving_errors():
            result = repr(args[0].item()) if is_size else func(*args, **kwargs)
        given = (args, list(kwargs.values()))
        if name in _READERS:
            self._note(name, _tensors(given))
        elif name == "__len__" or (name == "unbind" and _is_iterating()):
            self._note(name, args[:1], length=True)
        elif name in ("tensor", "as_tensor", "new_tensor") and len(self._warned) > warned:
            self._note(name, _tensors(given[0][name == "new_tensor" :]))
        elif len(self._warned) > warned and not name.startswith(_CHECKS):
            self._note(name, (tensor for tensor in _tensors(given) if not tensor.ndim))
        return result

    def _as_key(self, origin: Callable[..., int]) -> Callable[..., int]:
        """A tensor's hash is its identity, so the tracer's sizes would be in no dict or set."""

        def hash_of(tensor: torch.Tensor) -> int:
            frame = model_caller()
            if not frame or jit_trace.sample_of_size(tensor) is None or not reads_a_table(frame):
                return origin(tensor)
            self._note("__hash__", [tensor])
            return hash(tensor.item())

        return hash_of

    def _forgive_arguments(self, frame: FrameType) -> None:
        """torch tries `__index__` on a call's arguments, and then traces them all the same."""
        place = (id(frame), frame.f_lasti)
        while self._reads and (self._reads[-1].how, self._reads[-1].place) == ("__index__", place):
            self._reads.pop()

    def _note(self, how: str, tensors: Any, length: bool = False) -> None:
        frame, numbers = _caller(), list(map(jit_trace.value_number, tensors))
        is_replaced = any(each.f_code in self._replaced for each in frames_from(frame))
        if numbers and not is_replaced and not only_reports(frame):
            line, place = current_line(), (id(frame), frame.f_lasti)
            is_text = is_model_file(frame.f_code.co_filename) and makes_text(frame)
            is_key = how == "__hash__" or (is_text and not is_cache_key(frame))
            self._reads += [_Read(number, how, line, place, length, is_key) for number in numbers]

    def _conclude(self, found: dict[int | None, Provenance]) -> None:
        refused: dict[Line | None, None] = {}
        assumed: dict[tuple[str, Line | None], tuple[Assumption, bool]] = {}
        for read in self._reads:
            value = found.get(read.number) or Provenance()
            value = value.of_dim(0) if read.length else value
            if DATA in value.contents:
                refused[read.line] = None
            elif value.contents and read.is_key:
                raise ExportError(
                    f"The model makes text or a key of the dynamic size {min(value.contents)}, "
                    f"which the TorchScript tracer would fix at the example's:{at(read.line)}\n"
                    "Fix that axis, or compare the size itself, in the model or in a function rule."
                )
            elif value.contents:
                each = self._assumption(read, value)
                assumed[each.text, each.line] = each, value.formula is None
        if refused:
            raise ExportError(
                "The TorchScript tracer would fix a value that depends on the input's data, so "
                f"the file would be right only for the example:{''.join(map(at, [*refused][:5]))}\n"
                "Keep that value in tensors, as torch.where does, in the model or in a function "
                "rule. ONNX from opset 18 on is exported without this tracer."
            )
        self.assumptions = [each for each, _ in assumed.values()]
        self.opaque = [each for each, is_opaque in assumed.values() if is_opaque]

    def _assumption(self, read: _Read, value: Provenance) -> Assumption:
        axes, example, formula = tuple(sorted(value.contents)), self.sizes, value.formula
        if formula is None:
            text = " and ".join(f"{name} == {example[name]}" for name in axes)
            return Assumption(
                text, axes, lambda s: all(s[n] == example[n] for n in axes), read.line
            )
        kind: Any = {"__bool__": bool, "__int__": int}.get(read.how, lambda number: number)
        fixed = kind(formula.at(example))
        text = f"{formula.text} == {fixed}"
        if kind is bool:
            text = formula.text if fixed else f"not ({formula.text})"
        return Assumption(text, axes, lambda s: kind(formula.at(s)) == fixed, read.line, True)


def _tensors(item: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(item):
        yield item
    elif isinstance(item, (list, tuple)):
        yield from itertools.chain.from_iterable(map(_tensors, item))


def _caller() -> FrameType:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in frames if frame.f_globals.get("__name__") not in _RELAYS)


def _is_iterating() -> bool:
    nearest = itertools.islice(frames_from(sys._getframe()), 8)
    return any(frame.f_code is torch.Tensor.__iter__.__code__ for frame in nearest)


def _replaced_code(kind: Any = torch.autograd.Function) -> Iterator[Any]:
    """What the `forward` of a `Function` with a symbolic does is not in the ONNX file."""
    for child in kind.__subclasses__():
        if hasattr(child, "symbolic"):
            yield getattr(inspect.unwrap(child.forward), "__code__", None)
        yield from _replaced_code(child)
