"""The TorchScript tracer's graph while it grows, and what each of its values depends on."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_C: Any = torch._C  # its stubs lack the tracer's functions
Sizes = Mapping[str, int]
Sources = frozenset[Any]  # names of dynamic axes, and DATA

DATA = object()

_SIZES = {"size", "sym_size", "numel", "len"}
_TAKE_ONLY_SHAPES = {
    "zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty",
    "new_full", "_shape_as_tensor",
}  # fmt: skip
_SHAPED_BY_VALUES = {
    "nonzero", "nonzero_numpy", "argwhere", "masked_select", "_unique", "_unique2", "unique_dim",
    "unique_consecutive", "bincount", "repeat_interleave", "arange", "linspace", "one_hot",
    "_pack_padded_sequence", "_pad_packed_sequence", "tensor_split", "nms", "CallFunction",
    "CallMethod",
}  # fmt: skip
_VIEWS = {
    "select", "slice", "narrow", "view", "view_as", "reshape", "flatten", "unflatten", "squeeze",
    "unsqueeze", "permute", "transpose", "t", "expand", "diagonal", "as_strided", "detach",
    "split", "split_with_sizes", "chunk", "unbind", "ListUnpack",
}  # fmt: skip
_CASTS = {"NumToTensor", "Int", "ScalarImplicit", "detach"}
_ARITHMETIC: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "add": ("+", operator.add), "sub": ("-", operator.sub), "mul": ("*", operator.mul),
    "div": ("/", operator.truediv), "floor_divide": ("//", operator.floordiv),
    "remainder": ("%", operator.mod), "eq": ("==", operator.eq), "ne": ("!=", operator.ne),
    "lt": ("<", operator.lt), "le": ("<=", operator.le), "gt": (">", operator.gt),
    "ge": (">=", operator.ge),
}  # fmt: skip


@dataclass(frozen=True)
class Formula:
    text: str
    at: Callable[[Sizes], Any]


@dataclass
class Provenance:
    """What a value's contents and its shape follow. A size may be known as a formula of the axes.

    A tensor and its views share `contents`, so that a write to one reaches the others.
    """

    contents: set[Any] = field(default_factory=set)
    shape: Sources = frozenset()
    formula: Formula | None = None
    dims: Sequence[Any] | None = None  # of an input: a size or an axis name for each

    def of_dim(self, dim: int) -> Provenance:
        if self.dims is None:
            return Provenance(set(self.shape))
        size = self.dims[dim]
        if isinstance(size, str):
            return Provenance({size}, formula=Formula(size, operator.itemgetter(size)))
        return _constant(size)


def value_number(tensor: torch.Tensor) -> int | None:
    """Identify a tensor's value in the graph that is being traced."""
    try:
        return int(_C._get_value_trace(tensor).unique())
    except RuntimeError:  # a weight that the tracer wasn't given
        return None


def python_binding(function: Any) -> Any:
    """For an aten operator, torch's function or method of that name. Else `function` itself."""
    if getattr(function, "namespace", None) != "aten":
        return function
    name = function.overloadpacket.__name__
    homes = (_C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special, torch.Tensor)
    return next((getattr(home, name) for home in homes if hasattr(home, name)), function)


def sample_of_size(tensor: torch.Tensor) -> Any:
    """The tracer gives sizes as tensors. For one, return a number of its eager type, else None."""
    with _C.DisableTorchFunction():
        if not _C._is_tracing() or tensor.ndim:
            return None
        try:
            kinds = _leaves(_C._get_value_trace(tensor).node())
        except RuntimeError:  # a weight that the tracer wasn't given
            return None
        sample = False if tensor.dtype is torch.bool else 0.0 if tensor.is_floating_point() else 0
    return sample if kinds - {"Constant"} == {"NumToTensor"} else None


def _leaves(node: Any) -> set[str]:
    """The kinds of node that an arithmetic expression starts from."""
    name = node.kind().partition("::")[2]
    if name not in _ARITHMETIC:
        return {name}
    return set().union(*(_leaves(value.node()) for value in node.inputs()))


@contextlib.contextmanager
def surviving_errors() -> Iterator[None]:
    """An operator that raises leaves the tracer off, and torch crashes if the model goes on."""
    state = _C._get_tracing_state()
    try:
        yield
    except Exception:
        if state and not _C._is_tracing():
            _C._set_tracing_state(state)
            unfinished = [n for n in _nodes(state.graph()) if n.kind().startswith("aten::")][-1:]
            for node in (node for node in unfinished if not node.outputsSize()):
                node.destroy()
        raise


@contextlib.contextmanager
def beneath_other_modes(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter `mode` so that it sees the calls that the rules make, not those that they replace."""
    others = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for each in (mode, *reversed(others)):
        _C._push_on_torch_function_stack(each)
    try:
        yield
    finally:
        for _ in range(len(others) + 1):
            _C._pop_torch_function_stack()
        for each in reversed(others):
            _C._push_on_torch_function_stack(each)


def provenances(inputs: Mapping[int | None, Sequence[Any]]) -> dict[int | None, Provenance]:
    """Follow the inputs, given by value number with their dims, through the graph so far."""
    found = {
        number: Provenance({DATA}, frozenset(n for n in dims if isinstance(n, str)), dims=dims)
        for number, dims in inputs.items()
    }
    for node in _nodes(_C._get_tracing_state().graph()):
        given = [found.get(value.unique()) or Provenance() for value in node.inputs()]
        for value in node.outputs():
            found[value.unique()] = _result(node, given)
    return found


def _nodes(block: Any) -> Iterator[Any]:
    """While a graph is traced, each submodule's nodes are in a block of their own."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _result(node: Any, given: Sequence[Provenance]) -> Provenance:
    name = node.kind().partition("::")[2]
    if name == "Constant":
        return _constant(node.output().toIValue())
    if name in _SIZES:
        dim = given[1].formula if len(given) > 1 and not given[1].contents else None
        return given[0].of_dim(dim.at({})) if dim else Provenance(set(given[0].shape))
    contents = set().union(*(each.contents | each.shape for each in given))
    shape = frozenset().union(*(each.shape for each in given))
    for value, each in zip(node.inputs(), given, strict=True):
        if str(value.type()) in ("int", "List[int]") or _shapes_result(name, node, value):
            shape |= each.contents
    if name in _TAKE_ONLY_SHAPES:
        contents = set(shape).union(*(each.contents for each in given[1:]))
    if given and (name in _VIEWS or (name.endswith("_") and not name.startswith("__"))):
        given[0].contents.update(contents)
        contents = given[0].contents
    if name in ("index_put", "index_put_", "copy_", "__setitem__"):
        shape = given[0].shape
    return Provenance(contents, shape, _formula(name, given))


def _shapes_result(name: str, node: Any, value: Any) -> bool:
    """Whether the contents of `value`, an input of `node`, decide the shape of its result."""
    if name == "index":
        items = value.node().inputs() if value.node().kind() == "prim::ListConstruct" else ()
        tensors = (item.type() for item in items if item.type().kind() == "TensorType")
        return any(kind.scalarType() in ("Bool", "Byte") for kind in tensors)
    if name in ("repeat_interleave", "tensor_split") and node.inputsSize() > 2:
        return bool(value.unique() == node.inputsAt(1).unique())
    return name in _SHAPED_BY_VALUES or (name == "where" and node.inputsSize() == 1)


def _constant(value: Any) -> Provenance:
    if torch.is_tensor(value) and not value.ndim and not value.is_complex():
        value = value.tolist()
    is_number = isinstance(value, (int, float))
    return Provenance(formula=Formula(str(value), lambda sizes: value) if is_number else None)


def _formula(name: str, given: Sequence[Provenance]) -> Formula | None:
    parts = [each.formula for each in given if each.formula]
    if not parts or len(parts) != len(given):
        return None
    if name in _CASTS:
        return parts[0]
    if name not in _ARITHMETIC or [part.text for part in parts[2:]] not in ([], ["1"]):
        return None
    (symbol, function), left, right = _ARITHMETIC[name], parts[0], parts[1]
    texts = (f"({part.text})" if " " in part.text else part.text for part in (left, right))
    return Formula(
        f" {symbol} ".join(texts), lambda sizes: function(left.at(sizes), right.at(sizes))
    )
