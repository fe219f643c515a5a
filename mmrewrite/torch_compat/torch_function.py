"""What reaches a `TorchFunctionMode`, under which name, and from whom."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from mmrewrite.core.annotations import copy_annotations
from mmrewrite.torch_compat.dynamo import run_when_traced

_NAMESPACES = tuple(
    getattr(torch._C, name)
    for name in ("_VariableFunctions", "_nn", "_fft", "_linalg", "_special", "_sparse", "_nested")
)
_BYPASS_MODES = {"from_numpy", "frombuffer", "as_subclass", "_make_subclass", "__class__"}

_ARITHMETIC = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "matmul": "matmul", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift", "neg": "neg", "abs": "abs", "invert": "bitwise_not",
    "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge",
}  # fmt: skip

# Frames that hand a call on for someone else.
_RELAYS = {
    "torch.overrides",
    "torch._tensor",
    "torch._jit_internal",
    "torch._ops",
    "mmrewrite.rewriters.interception",
}
# Code that handles tensors in order to capture, convert or store a model, not as a part of it.
_MACHINERY = (
    "torch._", "torch.fx", "torch.export", "torch.onnx", "torch.jit", "torch.serialization",
    "onnxscript", "onnx_ir", "mmrewrite.capture", "mmrewrite.onnx", "mmrewrite.torch_compat",
)  # fmt: skip
# It runs in the place of the model's own statements.
_CONVERTED = "mmrewrite.capture.control_flow.runtime"


def reaches_mode(function: object) -> bool:
    """Say whether a call of `function` is offered to a torch function mode."""
    if isinstance(function, types.FunctionType):
        return function.__globals__.get("__name__", "").startswith("torch.") and (
            "handle_torch_function" in function.__code__.co_names
            or function in torch._jit_internal.boolean_dispatched
        )
    if is_operator(function):
        return True
    if isinstance(function, types.MethodWrapperType):  # a property's setter
        return reaches_mode(function.__self__)
    name = getattr(function, "__name__", "")
    if name in _BYPASS_MODES:
        return False
    if isinstance(function, types.BuiltinFunctionType):
        return any(getattr(namespace, name, None) is function for namespace in _NAMESPACES)
    return getattr(function, "__objclass__", None) is torch._C.TensorBase


def method_of(function: Any) -> Any:
    """Return the Tensor method that an operator stands for; anything else is returned as it is."""
    return _METHODS.get(id(function), function)


@run_when_traced
def mode_key(function: Any) -> str:
    """A key that all spellings of a function share. It is text, so that Dynamo can guard on it."""
    if type(function) is types.MethodWrapperType:  # a property's getter, made anew on each access
        return f"{function.__name__} {id(function.__self__)}"
    return _METHOD_KEYS.get(id(function)) or f"mode {id(function)}"


def _operator_methods() -> dict[int, Any]:
    pairs = [(method, f"__{symbol}__") for symbol, method in _ARITHMETIC.items()]
    pairs += [(f"{method}_", f"__i{symbol}__") for symbol, method in _ARITHMETIC.items()]
    pairs += [(name, name) for name in ("__getitem__", "__setitem__")]
    return {
        id(getattr(owner, name)): getattr(torch.Tensor, method)
        for method, symbol in pairs
        if hasattr(torch.Tensor, method) and hasattr(torch.Tensor, symbol)
        for owner in (torch.Tensor, torch._C.TensorBase, operator)
        for name in ((symbol,) if owner is operator else (symbol, method))
        if hasattr(owner, name)
    }


_METHODS = _operator_methods()
_METHOD_KEYS = {spelling: f"Tensor.{id(method)}" for spelling, method in _METHODS.items()}


def is_operator(function: object) -> bool:
    """Whether `function` is an operator or one of its overloads."""
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def called_by_machinery(function: object) -> bool:
    """Say whether the call came from an exporter, or from a graph that holds the rules already."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and _is_relay(frame):
        asked_for_itself = frame.f_code is torch.overrides.handle_torch_function.__code__
        frame = frame.f_back
        if frame and asked_for_itself:
            frame = frame.f_back
    if frame is None:
        return False
    if "eval_with_key" in frame.f_code.co_filename:
        meta = getattr(frame.f_locals.get("self"), "meta", ())
        return "dynamo_compile_id" in meta or is_operator(function)
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_MACHINERY) and not module.startswith(_CONVERTED)


def _is_relay(frame: types.FrameType) -> bool:
    return (
        frame.f_globals.get("__name__") in _RELAYS or frame.f_code.co_name == "__torch_function__"
    )


def remove_mode(mode: TorchFunctionMode | None) -> None:
    """Take `mode` off this thread's stack, even if others were pushed after it."""
    above = []
    while torch._C._len_torch_function_stack():
        if (top := torch._C._pop_torch_function_stack()) is mode:
            break
        above.append(top)
    for other in reversed(above):
        torch._C._push_on_torch_function_stack(other)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Take every mode off this thread's stack for a block, which may still enter its own."""
    depth = torch._C._len_torch_function_stack()
    modes = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


@functools.cache
def functional_bodies() -> dict[str, Callable[..., Any]]:
    """Map each `F.*` to a copy that skips its own override check, so that a mode sees inside it.

    `torch.overrides.redispatch_function` would do this, but `torch.compile` can't trace it.
    """
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    namespace = {**vars(F), **dict.fromkeys(checks, _never)}
    return {
        mode_key(function): copy_function(function, namespace)
        for function in vars(F).values()
        if reaches_mode(function) and getattr(function, "__globals__", None) is vars(F)
    }


def copy_function(function: Any, namespace: dict[str, Any] | None = None) -> Any:
    """Return a new function with the same code, and with `namespace` as its globals if given."""
    copy = types.FunctionType(
        function.__code__,
        namespace or function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy_annotations(function, copy)
    copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
    copy.__doc__ = function.__doc__
    vars(copy).update(vars(function))
    return copy


def _never(*tensors: object) -> bool:
    return False
