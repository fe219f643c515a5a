"""What ExecuTorch doesn't say in public: its thread pool, and which kernels a graph needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from executorch.extension.pybindings import portable_lib


def thread_count() -> int:
    return int(portable_lib._threadpool_get_thread_count())


def resize_thread_pool(threads: int) -> None:
    portable_lib._unsafe_reset_threadpool(threads)


def edge_config() -> Any:
    """Its own validation stops at the first operator outside a set that is not the runtime's."""
    from executorch.exir import EdgeCompileConfig

    return EdgeCompileConfig(_check_ir_validity=False)


def operators_without_kernels(nodes: Iterable[Any]) -> list[tuple[str, Any]]:
    known = {name.partition(".")[0] for name in portable_lib._get_operator_names()}
    named = [(node.target._schema.name, node) for node in nodes if hasattr(node.target, "_schema")]
    return [
        (name, node)
        for name, node in named
        if name not in known and hasattr(node.meta.get("val"), "__len__")  # tensors, or several
    ]
