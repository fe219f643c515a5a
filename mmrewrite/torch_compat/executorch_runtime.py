"""ExecuTorch's native bindings. Its public wrapper imports the whole compiler, for seconds."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch  # first, as the bindings link to its libraries

from mmrewrite.torch_compat.private import private

_native = private("executorch.extension.pybindings._C", "The executorch backend")
_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Method:
    """A program's `forward`. The program owns memory that the method uses."""

    def __init__(self, path: str):
        self._program = _native._load_program(path)
        self._method = self._program.load_method("forward")

    def __call__(self, tensors: list[torch.Tensor]) -> Any:
        return self._method(tensors)


def thread_count() -> int:
    """Return the size of the process's thread pool."""
    return int(_native._threadpool_get_thread_count())


def resize_thread_pool(threads: int) -> None:
    """Set the size of the process's thread pool."""
    _native._unsafe_reset_threadpool(threads)


def edge_config() -> Any:
    """Return a config without validation, whose set of operators is not the runtime's."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False)


def has_kernel(operator: Any) -> bool:
    """Whether the converter keeps an operator, and the runtime's registry has it."""
    from mmrewrite.torch_compat.decomposing import core_decompositions

    if not hasattr(operator, "overloadpacket"):
        return operator.name() in ("cond", "map_impl", "scan")
    if operator in core_decompositions():
        return False
    packet = operator.overloadpacket
    if operator.is_view:  # the converter makes a copy of each
        packet = getattr(torch.ops.aten, f"{packet.__name__}_copy", packet)
    variants = (getattr(packet, name) for name in packet.overloads())
    found = [variant for variant in variants if variant.name() in _operator_names()]
    return _inputs(operator) in map(_inputs, found)


def _inputs(operator: Any) -> list[tuple[str, str]]:
    """A kernel writes to an `out`, and so takes no options for making a tensor."""
    arguments = (a for a in operator._schema.arguments if not a.is_out and a.name not in _OPTIONS)
    return [(argument.name, str(argument.type)) for argument in arguments]


@functools.cache
def _operator_names() -> frozenset[str]:
    return frozenset(_native._get_operator_names())


def operators_without_kernels(nodes: Iterable[Any]) -> list[tuple[str, Any]]:
    """Return the operator's name and the node, for each node that the runtime can't run."""
    known = {name.partition(".")[0] for name in _operator_names()}
    named = [(node.target._schema.name, node) for node in nodes if hasattr(node.target, "_schema")]
    return [
        (name, node)
        for name, node in named
        if name not in known and hasattr(node.meta.get("val"), "__len__")  # tensors, or several
    ]
