"""Carry a Python call through `torch.export` as one operator, to be translated as a whole."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

_numbers = itertools.count()
_calls: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()

_library = torch.library.Library("mmrewrite", "FRAGMENT")
_library.define("opaque_call(Tensor[] tensors, int call) -> Tensor[]")
OPERATOR = torch.ops.mmrewrite.opaque_call.default


@dataclass(eq=False)
class Call:
    """One call in the graph. Whoever translates it must keep this alive until then."""

    number: int
    function: Callable[..., Any]
    translate: Callable[..., Any]
    leaves: list[Any]  # the arguments, with `...` for each tensor
    structure: Any
    results: list[tuple[list[Any], torch.dtype, torch.device]]  # a size is None if data decides it

    def arguments(self, tensors: Sequence[Any]) -> Any:
        """Return the call's arguments, with `tensors` in the places of its tensors."""
        unused = iter(tensors)
        leaves = [next(unused) if leaf is ... else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


def is_traced(args: Any) -> bool:
    """Whether any of the nested `args` is a fake tensor."""
    return any(isinstance(leaf, FakeTensor) for leaf in pytree.tree_leaves(args))


def emit(
    function: Callable[..., Any], args: tuple[Any, ...], translate: Callable[..., Any]
) -> tuple[Any, Call]:
    """Record `function(*args)` as one operator. Returns its result, and the `Call` to keep."""
    leaves, structure = pytree.tree_flatten(args)
    results, layout = pytree.tree_flatten(
        _describe(function, args), lambda item: isinstance(item, _Result)
    )
    leaves = [_as_tensor(leaf) if isinstance(leaf, py_sym_types) else leaf for leaf in leaves]
    call = Call(
        next(_numbers),
        function,
        translate,
        [... if torch.is_tensor(leaf) else leaf for leaf in leaves],
        structure,
        [(r.sizes, r.dtype, r.device) for r in results if isinstance(r, _Result)],
    )
    _calls[call.number] = call
    tensors = iter(OPERATOR([leaf for leaf in leaves if torch.is_tensor(leaf)], call.number))
    filled = [next(tensors) if isinstance(item, _Result) else item for item in results]
    return pytree.tree_unflatten(filled, layout), call


def _as_tensor(number: Any) -> torch.Tensor:
    dtypes = {torch.SymInt: torch.int64, torch.SymFloat: torch.float32, torch.SymBool: torch.bool}
    return torch.scalar_tensor(number, dtype=dtypes[type(number)])


@dataclass
class _Result:
    sizes: list[Any]
    dtype: torch.dtype
    device: torch.device


def _describe(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Find the results' shapes from fake tensors or, if the function needs data, from real ones."""
    mode = next(t for t in pytree.tree_leaves(args) if isinstance(t, FakeTensor)).fake_mode
    env = mode.shape_env
    assert env is not None
    with disable_proxy_modes_tracing(), torch.no_grad():
        with contextlib.suppress(Exception), env.ignore_fresh_unbacked_symbols():
            return pytree.tree_map_only(torch.Tensor, _result_of_fake, function(*args))
        with unset_fake_temporarily():
            return _measure(function, args)


def _result_of_fake(tensor: torch.Tensor) -> _Result:
    sizes = [None if free_unbacked_symbols(size) else size for size in tensor.shape]
    return _Result(sizes, tensor.dtype, tensor.device)


def _measure(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Run twice, on other values and sizes. A size is fixed, an input's, or left to the data."""
    tensors = [leaf for leaf in pytree.tree_leaves(args) if torch.is_tensor(leaf)]
    symbols = {str(n): n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)}
    growth = {name: index + 1 for index, name in enumerate(symbols)}
    generator = torch.Generator().manual_seed(0)

    def size(n: Any, step: int) -> Any:
        return (
            (n.node.hint or 2) + step * growth.get(str(n), 0) if isinstance(n, py_sym_types) else n
        )

    def real(leaf: Any, step: int) -> Any:
        if not torch.is_tensor(leaf):
            return size(leaf, step)
        shape = [size(n, step) for n in leaf.shape]
        return torch.rand(shape, generator=generator).to(leaf.device, leaf.dtype)

    def result(first: Any, second: Any) -> Any:
        if not torch.is_tensor(first):
            return first
        known = {(size(n, 0), size(n, 1)): n for n in symbols.values()}
        pairs = zip(first.shape, second.shape, strict=True)
        return _Result(
            [a if a == b else known.get((a, b)) for a, b in pairs], first.dtype, first.device
        )

    runs = [function(*pytree.tree_map(lambda leaf, s=s: real(leaf, s), args)) for s in (0, 1)]
    return pytree.tree_map(result, *runs)


def _run(tensors: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    call = _calls[number]
    results = pytree.tree_leaves(call.function(*call.arguments(tensors)))
    return [result.clone() for result in results if torch.is_tensor(result)]


def _run_fake(tensors: list[torch.Tensor], number: int) -> list[torch.Tensor]:
    fresh = torch.library.get_ctx().new_dynamic_size
    return [
        torch.empty([fresh() if n is None else n for n in sizes], dtype=dtype, device=device)
        for sizes, dtype, device in _calls[number].results
    ]


_library.impl("opaque_call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("mmrewrite::opaque_call", _run_fake, lib=_library)
