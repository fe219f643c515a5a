"""The places where torch's captures pass a torch function mode by, and how to lead them back.

Each hook turns one of torch's functions into its replacement.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from mmrewrite.torch_compat.patches import TorchPatch

Function = Callable[..., Any]


def is_loaded() -> bool:
    """Whether Dynamo, which holds most of the hooks' targets, has been imported."""
    return "torch._dynamo" in sys.modules


def hooks(mode: type, replacement_of: Function) -> dict[TorchPatch, Function]:
    """Map each patch to its hook. `replacement_of(func)` gives the rule that is due in `mode`."""
    return {
        TorchPatch.NON_STRICT_RULES: functools.partial(_symbolic_indexing, replacement_of),
        TorchPatch.STRICT_RULES: _strict_export,
        TorchPatch.BRANCH_RULES: functools.partial(_branches, mode),
        TorchPatch.BRANCH_MODES: _modes_in_branches,
        TorchPatch.PROPERTY_RULES: functools.partial(_properties, replacement_of),
    }


def _symbolic_indexing(replacement_of: Function, origin: Function) -> Function:
    """Non-strict export turns `x[:n]` into other operators before an older mode sees it."""

    def __torch_function__(
        self: Any, func: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (replacement := replacement_of(func)):
            with self:
                return replacement(*args, **(kwargs or {}))
        return origin(self, func, kinds, args, kwargs)

    return __torch_function__


def _strict_export(origin: Function) -> Function:
    """Strict export doesn't tell Dynamo about the modes that are on, as `torch.compile` does."""

    def capture_frame(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.variables.torch_function.torch_function_mode_stack_state_mgr:
            return origin(*args, **kwargs)

    return capture_frame


def _branches(mode: type, origin: Function) -> Function:
    """A mode is off while it hands on `torch.cond`, which is when the branches are traced."""

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        stack = tx.symbolic_torch_function_state.mode_stack
        if stack and isinstance(stack[-1].value, mode):
            return self._call_function(tx, args, kwargs)
        return origin(self, tx, args, kwargs)

    return call_function


def _modes_in_branches(origin: Function) -> Function:
    """A branch may have no side effect, and Dynamo takes a balanced `with mode:` for one."""

    def check_allowed_side_effect(self: Any, item: Any) -> Any:
        return type(item).__name__ == "TorchFunctionModeStackVariable" or origin(self, item)

    return check_allowed_side_effect


def _properties(replacement_of: Function, origin: Function) -> Function:
    """Dynamo reads `x.T` and the like without asking a mode."""

    def get_attribute(self: Any, tx: Any, name: str) -> Any:
        descriptor = getattr(torch.Tensor, name, None)
        dispatch = torch._dynamo.variables.torch_function
        if (
            isinstance(descriptor, types.GetSetDescriptorType)
            and replacement_of(descriptor.__get__, whoever_calls=True)
            and tx.current_instruction.argval == name
            and dispatch.can_dispatch_torch_function(tx, [self], {})
        ):
            getter = torch._dynamo.variables.VariableTracker.build(tx, descriptor.__get__)
            return dispatch.dispatch_torch_function(tx, getter, [self], {})
        return origin(self, tx, name)

    return get_attribute
