"""Have `isinstance`, `type` and `match` take a symbolic value for what it is in eager PyTorch."""

from __future__ import annotations

import dis
import functools
import re
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.control_flow.runtime.records import Records
from mmrewrite.capture.control_flow.runtime.rows import Rows
from mmrewrite.capture.control_flow.subgraphs.size_facts import SYMBOLIC
from mmrewrite.capture.locations import at, current_line
from mmrewrite.capture.python.model_code import is_model_file, model_caller, source_of
from mmrewrite.capture.python.uses import is_tested_by_identity, only_reports
from mmrewrite.capture.sizes.ordering import sorted_
from mmrewrite.capture.sizes.symbolic_builtins import is_shadow_of
from mmrewrite.capture.sizes.symbolic_math import guarded_value
from mmrewrite.capture.sizes.traced_arrays import TracedArray
from mmrewrite.capture.torchscript import jit_trace
from mmrewrite.core.registry import all_rules
from mmrewrite.errors import ExportError
from mmrewrite.rewriters import gates
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.torch_compat.fake_kernels import is_fake
from mmrewrite.torch_compat.patches import TorchPatch

_SAMPLES = {
    torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False, TracedArray: np.empty(0),
    Rows: [], Records: [],
}  # fmt: skip
_MATCH_CLASS = dis.opmap["MATCH_CLASS"]
_READ_CLASS = (
    "isscalar", "singledispatch.<locals>.wrapper", "singledispatchmethod.__get__.<locals>._method",
)  # fmt: skip
_LACKING = {name for kind in SYMBOLIC for name in {*dir(_SAMPLES[kind])} - {*dir(kind)}}
_NEEDS_TYPE_ITSELF = re.compile(r"\btype(\.__| \| [A-Z])")  # as in `type.__call__(cls)`
_CAPTURE_AWARE = {"SymInt", "SymFloat", "SymBool", "is_tracing", "_is_tracing", "is_in_onnx_export"}


def _sample(value: Any) -> Any:
    """A plain value of the type that `value` has in eager PyTorch, or None if it is plain."""
    if type(value) is torch.Tensor:
        return jit_trace.sample_of_size(value)
    return _SAMPLES.get(type(value))


def _wants_eager_types(frame: FrameType | None) -> bool:
    """Rules, and code that names the symbolic types, ask in order to tell them from plain ones."""
    if frame is None or not _CAPTURE_AWARE.isdisjoint(frame.f_code.co_names):
        return False
    return all(getattr(rule.body, "__code__", None) is not frame.f_code for rule in all_rules())


def _isinstance(value: Any, kinds: Any, /) -> bool:
    found = isinstance(value, kinds)
    if found or torch.compiler.is_dynamo_compiling() or (sample := _sample(value)) is None:
        return found
    return isinstance(sample, kinds) and _wants_eager_types(sys._getframe(1))


class _Type:
    """Passes for `type`. It is no class, as Dynamo could not call one inside `torch.cond`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kind = type(*args, **kwargs)
        if len(args) != 1 or torch.compiler.is_dynamo_compiling():
            return kind
        caller, sample = sys._getframe(1), _sample(args[0])
        if sample is not None and _wants_eager_types(caller):
            kind = type(sample)
        elif is_fake(args[0]) and _wants_eager_types(caller):
            kind = torch.nn.Parameter if isinstance(args[0], torch.nn.Parameter) else torch.Tensor
        shadow = caller.f_globals.get(kind.__name__)  # for `type(n) is int`, if `int` has one
        return shadow if shadow is self or is_shadow_of(shadow, kind) else kind

    def __instancecheck__(self, item: Any) -> bool:
        return isinstance(item, type)

    def __subclasscheck__(self, kind: type) -> bool:
        return id(kind) == id(self) or issubclass(kind, type)

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (type,)

    def __getitem__(self, item: Any) -> Any:
        return type[item]


_SHADOWS: dict[str, Any] = {"isinstance": _isinstance, "type": _Type(), "sorted": sorted_}


def refuse_identity_test(result: Any) -> None:
    """Raise `ExportError` if an operator's symbolic bool meets `is True`, which has no hook."""
    frame = model_caller() if isinstance(result, torch.SymBool) else None
    if frame and is_tested_by_identity(frame) and not only_reports(frame):
        raise ExportError(
            "The model compares a value from the input's data with True or False by identity, "
            f"which a file can't follow:{at(current_line())}\n"
            "Write `if flag` for `if flag is True`, in the model or in a function rule."
        )


def show_eager_types(frame: FrameType, undo: ExitStack) -> None:
    """Have the function starting in `frame` see eager types and `sorted_`, until `undo` ends."""
    code, scope = frame.f_code, frame.f_globals
    is_models = is_model_file(code.co_filename) and code.co_name != "<module>"
    for name in _SHADOWS.keys() & code.co_names if is_models else ():
        if scope.get(name, _SHADOWS[name]) is _SHADOWS[name] and _can_shadow(frame, name):
            gates.hold(f"{id(scope)}[{name}]", functools.partial(_shadow, scope, name), undo)
    if _reads_attributes(code) if is_models else code.co_qualname in _READ_CLASS:
        # Only now, as it slows down every use of a size.
        apply_patch(undo, TorchPatch.NUMBER_CLASS, _with_eager_attributes)


def _reads_attributes(code: CodeType) -> bool:
    """Whether `code` may look for a number's `__class__`, or for what a symbolic one lacks."""
    asks = "hasattr" in code.co_names or "getattr" in code.co_names
    names = (constant for constant in code.co_consts if isinstance(constant, str))
    compares = "__class__" in code.co_names and not {"int", "float"}.isdisjoint(code.co_names)
    matches = _MATCH_CLASS in code.co_code[::2]
    return compares or matches or (asks and not _LACKING.isdisjoint(names))


def _can_shadow(frame: FrameType, name: str) -> bool:
    if name != "type":
        return True
    steps = dis.get_instructions(frame.f_code)
    is_read = any(step.opname == "LOAD_GLOBAL" and step.argval == name for step in steps)
    return is_read and not _NEEDS_TYPE_ITSELF.search(source_of(frame))


def _shadow(scope: dict[str, Any], name: str) -> tuple[Any, Callable[[], Any], None]:
    scope[name] = _SHADOWS[name]
    return scope[name], lambda: scope.pop(name, None), None


def _with_eager_attributes(origin: Callable[..., Any]) -> Callable[..., Any]:
    def get_attribute(number: Any, name: str) -> Any:
        if name == "__class__" and _wants_eager_types(model_caller()):
            return type(_sample(number))
        is_lacking = name in _LACKING and not hasattr(type(number), name)
        if is_lacking and hasattr(_sample(number), name) and model_caller():
            return number if name in ("real", "numerator") else getattr(guarded_value(number), name)
        return origin(number, name)

    return get_attribute
