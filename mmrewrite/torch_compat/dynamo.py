"""Keep Dynamo's caches true while functions are swapped."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from mmrewrite.torch_compat.private import private

Value = TypeVar("Value")
Function = TypeVar("Function", bound=Callable[..., Any])


def run_when_traced(function: Function) -> Function:
    """Have Dynamo call `function` rather than trace it.

    This is `torch.compiler.assume_constant_result`, without the second that importing Dynamo takes.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compile(function: Function) -> Function:
    """Keep Dynamo from `function` and all that it calls, at no cost for each call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def traceable_getter(variable: ContextVar[Value]) -> Callable[[], Value]:
    """Return `variable.get` in a form that Dynamo can trace, as it can't before torch 2.14.

    It does read a module's attribute afresh, both when it traces and when it checks its guards.
    """
    if torch.__version__ >= "2.14.0a0":
        return lambda: variable.get()
    reader: Any = types.ModuleType("context_variable")
    reader.__getattr__ = lambda name: variable.get() if name == "value" else getattr(object, name)
    return lambda: reader.value if torch.compiler.is_dynamo_compiling() else variable.get()


def forget_signature(function: Callable[..., Any]) -> None:
    """Dynamo remembers a function's parameters by its identity, and its code has changed."""
    cache = getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", ())
    if function in cache:
        del cache[function]  # type: ignore[union-attr]


@functools.cache
def build_lazy_tables() -> None:
    """Have torch index its own functions now, or it would record a gate for good."""
    feature = "Rewriting a torch builtin that bypasses __torch_function__"
    torch.overrides.get_overridable_functions()
    torch.overrides.get_testing_overrides()
    private("torch.utils._device._device_constructors", feature)()
    private("torch._dynamo.trace_rules.get_torch_obj_rule_map", feature)()
    private("torch.jit._builtins._get_builtin_table", feature)()
