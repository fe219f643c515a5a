"""What Python code may learn from a tensor.

Sizes become symbols. What else is taken from sizes or weights becomes an assumption that the graph
checks when it runs. What is taken from the inputs' data is refused.
"""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import fx, nn

from mmrewrite.graph.errors import GraphError
from mmrewrite.graph.layout import identity_of, is_tensor
from mmrewrite.graph.runtime import assume
from mmrewrite.graph.tracing.callers import current_location
from mmrewrite.graph.tracing.symbols import Symbol, is_symbol, plain, symbol_for
from mmrewrite.graph.tracing.values import Values
from mmrewrite.torch_compat.tracing import storage_of, unobserved

_RANDOM = ("rand", "bernoulli", "multinomial", "normal", "uniform", "poisson", "exponential")
_SELECTING = (
    "nonzero",
    "argwhere",
    "masked_select",
    "unique",
    "bincount",
    "nms",
    "batched_nms",
)


class ScalarTracker:
    """With `static`, every size that is read is a plain number under an assumption."""

    def __init__(self, values: Values, static: bool):
        self.values, self.static = values, static
        self.fixed: dict[str, str] = {}  # "ndim" or "dtype", to the first line that read one
        self.refusal: GraphError | None = None
        self.finished = False
        self._data: set[int | None] = set()  # ids of symbols and memories that depend on data
        self._data_sizes: dict[int, set[int]] = {}  # by tensor, the sizes that depend on data

    def add_data(self, value: Any) -> None:
        self._data.add(storage_of(value) if is_tensor(value) else id(value))

    def is_data(self, value: Any) -> bool:
        return (storage_of(value) if is_tensor(value) else id(value)) in self._data

    def spread(self, name: str, inputs: list[Any], changed: Iterable[Any]) -> None:
        """Note which of the values that an operation made or changed depend on data."""
        if not name.startswith(_RANDOM) and not any(map(self.is_data, inputs)):
            return
        sizes = {size for item in inputs for size in self._data_sizes.get(id(item), ())}
        is_masked = name == "__getitem__" and any(map(self._is_data_mask, inputs[1:]))
        selects = is_masked or name.startswith(_SELECTING) or (name, len(inputs)) == ("where", 1)
        for value in changed:
            self.add_data(value)
            if is_tensor(value) and value.dim() and (selects or sizes):
                counts = _counts_of(value, inputs[0], is_masked) if selects else set()
                self._data_sizes[id(value)] = sizes | counts

    def _is_data_mask(self, value: Any) -> bool:
        return is_tensor(value) and value.dtype == torch.bool and self.is_data(value)

    def fix(self, fact: str, tensor: torch.Tensor) -> None:
        if fact not in self.fixed and not isinstance(tensor, nn.Parameter):
            self.fixed[fact] = current_location()

    def size(self, tensor: torch.Tensor, axis: int) -> Any:
        size = tensor.size(axis)
        is_data = size in self._data_sizes.get(id(tensor), ())
        return self._derive("call_method", "size", (tensor, axis), size, is_data)

    def numel(self, tensor: torch.Tensor) -> Any:
        is_data = not self._data_sizes.get(id(tensor), set()).isdisjoint(tensor.shape)
        return self._derive("call_method", "numel", (tensor,), tensor.numel(), is_data)

    def calculate(self, function: Callable[..., Any], *operands: Any) -> Any:
        result = function(*plain(operands))
        if self.finished:
            return result
        with unobserved():
            is_data = any(map(self.is_data, operands))
            return self._derive("call_function", function, operands, result, is_data)

    def specialize(self, number: Any) -> Any:
        """Return the plain number, and assume from here on that it is the same."""
        if is_symbol(number) and not self.finished:
            with unobserved():
                if self.is_data(number):
                    self.refuse_data()
                self.assume(self.values.node_for(number), number.value)
        return plain(number)

    def _derive(self, op: str, target: Any, operands: Any, result: Any, is_data: bool) -> Any:
        scope, args = self.values.scope, self.values.argument(tuple(operands))
        key = (target, *(item if isinstance(item, fx.Node) else identity_of(item) for item in args))
        if key not in scope.calculated:
            name = getattr(target, "__name__", target)
            node = scope.emit(
                op, target, args, name=name, optional=True, kind="value", value=result
            )
            scope.calculated[key] = self.number(node, result, is_data)
        return scope.calculated[key]

    def number(self, node: fx.Node, value: Any, is_data: bool) -> Any:
        """Return what the model's code gets for the number that `node` yields."""
        if self.static or type(value) not in (int, float):
            if is_data:
                self.refuse_data()
            self.assume(node, value)
            return value
        symbol: Symbol = symbol_for(value, self)
        self.values.scope.bind(symbol, node)
        if is_data:
            self.add_data(symbol)
        return symbol

    def assume(self, node: Any, expected: Any, what: str = "a size or weight") -> fx.Node | None:
        scope = self.values.scope
        if not isinstance(node, fx.Node) or (assume, node) in scope.calculated:
            return None
        scope.calculated[assume, node] = True
        args = (node, expected, f"{what} that {current_location()} depends on")
        return scope.emit("call_function", assume, args, name="assumption", kind="nothing")

    def refuse_data(self) -> NoReturn:
        self.refuse(
            "takes a Python value from a tensor's data, as a branch on data does, and a trace "
            "would keep only the example's case. Compute it with tensors (torch.where), replace "
            "the function by a rule, or trace a part of the model"
        )

    def refuse(self, problem: str, where: str | None = None) -> NoReturn:
        """Raise, and remember having done so, as the model's code may catch the error."""
        where = where or current_location()
        file, _, line = where.rpartition(":")
        text = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
        self.refusal = self.refusal or GraphError(f"{where} {problem}.\n    {text}".rstrip())
        raise self.refusal


def _counts_of(selected: torch.Tensor, whole: torch.Tensor, is_masked: bool) -> set[int]:
    """Guess which sizes count what was selected. One that is missed becomes an assumption."""
    if is_masked and selected.shape[0] == whole.shape[0]:
        return set(selected.shape) - set(whole.shape) or {selected.shape[0]}
    return {selected.shape[0]}
