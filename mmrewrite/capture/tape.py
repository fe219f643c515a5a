"""Record code that `torch.export` can't, by running it aside and repeating its operator calls.

The tape lies below autograd and `vmap`, so it sees only elementary operators on plain tensors.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree

from mmrewrite.capture.control_flow.subgraphs.regions import Recording
from mmrewrite.torch_compat.torch_function import without_modes
from mmrewrite.torch_compat.watching import Call, Intercept

T = TypeVar("T")
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class _Noting(Intercept):
    records = True  # so that no fake kernel stands in for a composite operator, and hides it


class Tape:
    """The calls that were made while it ran, each with its arguments and result."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., Any], Any, Any, Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Note the block's operator calls here, and keep them out of the graph."""
        with without_modes(), disable_proxy_modes_tracing(), _Noting(self._note):
            yield

    def _note(self, call: Call) -> object:
        if call.name == "_to_copy" and isinstance(call.args[0], _SYMBOLIC):  # how vmap promotes
            call = Call(torch.ops.aten.scalar_tensor.default, call.args, call.kwargs)
        result = call.run()
        if call.operator.namespace != "prim" and _pytree.tree_any(torch.is_tensor, result):
            self._calls.append((*call, result))
        return result

    def deferred(self, hook: Callable[..., object]) -> Callable[..., object]:
        """Wrap a backward hook, so that it runs in its turn in the replay, on the graph's tensors.

        A hook returns a replacement for its first argument, or None.
        """

        def run(first: object, *rest: object) -> object:
            result = hook(first, *rest)
            return first if result is None else result

        def note(first: object, *rest: object) -> object:
            result = _pytree.tree_map_only(torch.Tensor, torch.clone, first)
            self._calls.append((run, (first, *rest), {}, result))
            return result

        return note

    def replay(self, wanted: T) -> T:
        """Record the calls in the graph, and return `wanted` with the graph's tensors in it."""
        made: dict[int, torch.Tensor] = {}
        number = functools.cache(Recording().number)

        def translated(values: Any) -> Any:
            values = _pytree.tree_map_only(_SYMBOLIC, lambda n: number(n.node.expr), values)
            return _pytree.tree_map_only(torch.Tensor, lambda t: made.get(id(t), t), values)

        for func, args, kwargs, result in self._calls:
            args, kwargs = translated((args, kwargs))
            # Autograd detaches what it saves, which must not cut off a gradient of this gradient.
            again = args[0] if func is torch.ops.aten.detach.default else func(*args, **kwargs)
            leaves = zip(*map(_pytree.tree_leaves, (result, again)), strict=True)
            made.update({id(old): new for old, new in leaves})
        return translated(wanted)
