"""Watch the model's Python during a capture, so that it takes no other course unnoticed."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from mmrewrite.capture.flat_model import call_model
from mmrewrite.capture.python.handlers import Handlers
from mmrewrite.capture.python.model_code import following, is_model_file
from mmrewrite.capture.python.symbolic_text import text_of_tensor, watch_text
from mmrewrite.capture.python.symbolic_types import refuse_identity_test, show_eager_types
from mmrewrite.rewriters.interception import apply_patch, redirect
from mmrewrite.rewriters.sites import site_of
from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]


@contextlib.contextmanager
def watching_call(handlers: Handlers) -> Iterator[None]:
    """Wrap one call of the model, under `torch.export` or the TorchScript tracer."""
    with contextlib.ExitStack() as undo, handlers.one_call():

        def first_call(frame: FrameType) -> bool:
            show_eager_types(frame, undo)
            return bool(frame.f_code.co_exceptiontable) and is_model_file(frame.f_code.co_filename)

        with following(first_call, handlers.trace):
            yield


@contextlib.contextmanager
def watching_export(handlers: Handlers) -> Iterator[None]:
    """Wrap a `torch.export` of a `FlatModel`."""

    def watched(origin: Function) -> Function:
        def call(*args: Any) -> Any:
            with contextlib.ExitStack() as undo:
                watch_text(undo)
                apply_patch(
                    undo, TorchPatch.OPERATOR_WATCH, functools.partial(_operators, handlers)
                )
                with watching_call(handlers):
                    return origin(*args)

        return call

    with contextlib.ExitStack() as undo:
        redirect(undo, site_of(call_model), watched)
        yield


def _operators(handlers: Handlers, origin: Function) -> Function:
    """Python's trace function is off inside operators, where a capture spends its time."""

    def __torch_function__(
        mode: Any, func: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return origin(mode, func, kinds, args, kwargs)
        trace, name = sys.gettrace(), getattr(func, "__name__", "")
        sys.settrace(None)
        try:
            if args and (text := text_of_tensor(name, args[0])) is not None:
                return text
            handlers.note_operator(name, args)
            result = origin(mode, func, kinds, args, kwargs)
            refuse_identity_test(result)
            return result
        finally:
            sys.settrace(trace)

    return __torch_function__
