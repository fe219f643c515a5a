"""Text and hashes of symbolic values. torch gives a symbol's name, such as "u0", for its text.

That serves for a message. For any other use a size is fixed at the example's, under a guard that
the check tests, and a value from the data is refused.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from mmrewrite.capture.control_flow.runtime.sequences import Steps
from mmrewrite.capture.control_flow.subgraphs.size_facts import SYMBOLIC, expr_of, follows_data
from mmrewrite.capture.locations import at, current_line
from mmrewrite.capture.python.model_code import frames_from, model_caller
from mmrewrite.capture.python.uses import is_cache_key, only_reports
from mmrewrite.capture.sizes.symbolic_math import guarded_value
from mmrewrite.capture.sizes.traced_arrays import TracedArray
from mmrewrite.errors import ExportError
from mmrewrite.rewriters.interception import apply_patch, redirect
from mmrewrite.rewriters.sites import attribute_site
from mmrewrite.torch_compat.fake_kernels import is_fake
from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]

_PERCENT = bytes([dis.opmap["BINARY_OP"], 6])  # the instruction of `a % b`
_PLACEHOLDERS = {"__int__": 0, "__index__": 0, "__float__": 0.0}


def watch_text(undo: ExitStack) -> None:
    """See each text that the model makes of a symbolic number, until `undo` unwinds."""
    apply_patch(undo, TorchPatch.NUMBER_TEXT, _as_text)
    for kind, name in itertools.product((Steps, TracedArray), ("__repr__", "__format__")):
        redirect(undo, attribute_site(kind, name), _as_text)
    conversions = {name: functools.partial(_in_template, name) for name in _PLACEHOLDERS}
    apply_patch(undo, TorchPatch.NUMBER_TEMPLATES, conversions)
    apply_patch(undo, TorchPatch.NUMBER_HASH, _as_key)


def text_of_tensor(method: str, tensor: Any) -> Any:
    """Return what a method of a traced tensor gives, if the model calls it for text; else None."""
    if method in _PLACEHOLDERS:
        return _placeholder(method, model_caller())
    if method in ("__repr__", "__format__") and is_fake(tensor) and (frame := model_caller()):
        return _text_of(tensor, frame)
    return None


def _text_of(value: Any, frame: FrameType, *spec: str) -> str:
    """Return what `repr(value)`, or `format(value, spec)`, gives to the model's `frame`."""
    is_number = isinstance(value, SYMBOLIC)
    if only_reports(frame) or (is_number and is_cache_key(frame)):
        return repr(value)
    if is_number and not follows_data(expr_of(value)):
        return format(guarded_value(value), *spec)
    raise ExportError(
        "The model makes text of a value that depends on the input's data, and a file can't "
        f"follow what is done with text:{at(current_line())}\n"
        "Compare the value itself, as in `if n == 1`, or index a list or ModuleList with it, in "
        "the model or in a function rule. Text that only goes to a log, warning or error is fine."
    )


def _as_text(origin: Function) -> Function:
    def text(value: Any, *spec: str) -> Any:
        frame = model_caller()
        return _text_of(value, frame, *spec) if frame else origin(value, *spec)

    return text


def _in_template(method: str, origin: Function) -> Function:
    def convert(number: Any) -> Any:
        placeholder = _placeholder(method, model_caller())
        return origin(number) if placeholder is None else placeholder

    return convert


def _placeholder(method: str, frame: FrameType | None) -> float | None:
    """`"%d" % n` asks for a plain number, which a message can do without."""
    if frame is None:
        return None
    inner = itertools.takewhile(lambda each: each is not frame.f_back, frames_from(sys._getframe()))
    is_template = any(f.f_code.co_code.startswith(_PERCENT, f.f_lasti) for f in inner)
    return _PLACEHOLDERS[method] if is_template and only_reports(frame) else None


def _as_key(origin: Function) -> Function:
    """Asking for a value from the data stops the capture, and `n in {1, 2}` is then converted."""

    def hash_of(number: Any) -> Any:
        needs_data = follows_data(expr_of(number)) if model_caller() else False
        return hash(guarded_value(number)) if needs_data else origin(number)

    return hash_of
