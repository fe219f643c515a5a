"""Private state of tensors, modules and the tracer."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from mmrewrite.torch_compat.private import private


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Hide a block's torch calls from every torch function mode, and so from rules."""
    return torch._C.DisableTorchFunction()  # type: ignore[no-any-return]


def version_of(tensor: torch.Tensor) -> int:
    """Count the in-place writes to a tensor and its views."""
    return 0 if tensor.is_inference() else int(tensor._version)


def storage_of(value: object) -> int | None:
    """Return a key that a tensor, or a node's, shares with its views. Anything else gives None."""
    value = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
    if not isinstance(value, torch.Tensor):
        return None
    with unobserved():
        return value.untyped_storage()._cdata if value.layout is torch.strided else id(value)


def owns_memory(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor fills its memory, which no other tensor or NumPy array shares."""
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        return False
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)  # `storage` itself is one
    return users == 2 and storage.resizable() and storage.nbytes() == tensor.nbytes


@contextlib.contextmanager
def announcing_capture() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, on which libraries avoid branches on data."""
    if not hasattr(torch.compiler, "_is_compiling_flag"):  # later releases keep it for each thread
        with private("torch.compiler._compile_session_context", "trace_module")():
            yield
        return
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def allowing_early_exit() -> Iterator[None]:
    """Let an exception that the block catches leave submodules, which upsets `torch.export`."""
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    tracer = getattr(proxy_tensor and proxy_tensor.get_proxy_mode(), "tracer", None)
    stack = getattr(tracer, "module_stack", {})
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks of its own before or after `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_uninitialized(module: nn.Module) -> bool:
    """Whether a module is a lazy layer that has not been called yet."""
    return "_initialize_hook" in vars(module)


def members_of(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return a module's own tables of parameters, buffers and submodules."""
    return module._parameters, module._buffers, module._modules


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    """Whether `name` is a buffer that the module's state dict holds."""
    return name in module._buffers and name not in module._non_persistent_buffers_set


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
