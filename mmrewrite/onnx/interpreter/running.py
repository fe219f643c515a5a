"""Run recorded nodes on tensors, which are as a rule being traced.

Sizes and constant scalars stay Python numbers, as torch takes no tensor for a shape. A Loop becomes
a `scan`, or is unrolled. What neither can do raises `NotImplementedError`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

from mmrewrite.onnx.builder import Value
from mmrewrite.onnx.interpreter.operators import FIRST_NUMBER, OPERATORS
from mmrewrite.onnx.interpreter.recording import STOCK, Graph, Node
from mmrewrite.torch_compat.decomposing import lifted, scan, without_tracing

_MOST_UNROLLED = 20_000  # nodes, beyond which a converter would take many minutes
_MOST_IDLE_STEPS = 100  # a loop that would end early takes all its steps here
_LONGEST_LIST = 16  # integers in a constant that may be a shape


def _quotient(a: Any, b: Any) -> Any:
    is_floor = statically_known_true(a >= 0) and statically_known_true(b > 0)
    return a // b if is_floor or statically_known_true(a % b == 0) else NotImplemented


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Div": _quotient,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}


class Interpreter:
    """Holds the values of one graph: tensors, numbers, or lists of sizes."""

    def __init__(self, device: torch.device, has_scan: bool, has_float64: bool):
        self._device, self._has_scan, self._has_float64 = device, has_scan, has_float64
        self._values: dict[object, Any] = {}
        self._tensors: dict[object, Tensor] = {}  # numbers that were needed as tensors
        self._steps = 0

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Return the values of the graph's outputs, which may be numbers."""
        self._assign(graph.inputs, inputs)
        for node in graph.nodes:
            self._steps += 1
            if self._steps > _MOST_UNROLLED:
                raise NotImplementedError("its loop is too long to unroll")
            made = self._results(node)
            is_many = len(node.outputs) > 1 or node.op_type in ("Loop", "If")
            self._assign(node.outputs, made if is_many else [made])
        return [self._values[value.onnx] for value in graph.outputs]

    def tensor(self, value: Value) -> Tensor:
        """Return a value that has been computed, as a tensor."""
        if value.onnx not in self._tensors:
            self._tensors[value.onnx] = self._as_tensor(self._values[value.onnx], value.dtype)
        return self._tensors[value.onnx]

    def _assign(self, names: Sequence[Value], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            self._values[name.onnx] = value
            self._tensors.pop(name.onnx, None)

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype is torch.float64 and not self._has_float64 else dtype

    def _as_tensor(self, data: Any, dtype: torch.dtype) -> Tensor:
        if isinstance(data, Tensor):
            return data
        if isinstance(data, list):
            parts = [self._as_tensor(item, dtype) for item in data]
            return torch.stack(parts) if parts else torch.zeros(0, dtype=dtype, device=self._device)
        return torch.full((), data, dtype=self._dtype(dtype), device=self._device)

    def _number(self, value: Value) -> Any:
        if isinstance(found := self._values[value.onnx], Tensor):
            raise NotImplementedError("a size or a number of steps depends on the data")
        return found

    def _results(self, node: Node) -> Any:
        name, inputs, attributes = node.op_type, node.inputs, node.attributes
        if name == "Constant":
            return self._constant(attributes["value"])
        if name == STOCK:
            return attributes["run"](*tree_map_only(Value, self._argument, inputs))
        if name == "If":
            return self._branch(inputs[0], attributes["then_branch"], attributes["else_branch"])
        if name == "Loop":
            return self._loop(attributes["body"], self._number(inputs[0]), inputs[2:])
        if name not in OPERATORS:
            raise NotImplementedError(f"it needs ONNX's {name}")
        attributes = tree_map_only(torch.dtype, self._dtype, attributes)
        given = [x if x is None else self._values[x.onnx] for x in inputs]
        if (folded := self._folded(node, given, attributes)) is not NotImplemented:
            return folded
        first = FIRST_NUMBER.get(name, len(inputs))
        if name == "Gather" and not isinstance(given[1], (Tensor, list)):
            first = 1
        tensors = [x if x is None else self.tensor(x) for x in inputs[:first]]
        attributes = {"device": self._device} if name == "Range" else attributes
        return OPERATORS[name](*tensors, *map(self._number, inputs[first:]), **attributes)

    def _argument(self, value: Value) -> Any:
        found = self._values[value.onnx]
        return found if isinstance(found, torch.SymInt) else self.tensor(value)

    def _constant(self, tensor: Tensor) -> Any:
        with without_tracing():
            tensor = tensor.to(self._dtype(tensor.dtype))
            is_sizes = tensor.ndim == 1 and tensor.dtype is torch.int64
            if not tensor.ndim or (is_sizes and len(tensor) <= _LONGEST_LIST):
                return tensor.tolist()
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return lifted(tensor, self._device)

    def _folded(self, node: Node, given: list[Any], attributes: dict[str, Any]) -> Any:
        """Compute what has only numbers for inputs, and a number or a list as its result."""
        name, (result, *_) = node.op_type, node.outputs
        if name == "Identity" or any(isinstance(x, Tensor) for x in given):
            return given[0] if name == "Identity" else NotImplemented
        if name == "Concat":
            return tree_leaves(given)
        if name == "Squeeze":
            return given[0][0]
        if name == "Unsqueeze" and result.ndim == 1:
            return given[:1]
        if result.ndim or any(isinstance(x, list) or x is None for x in given):
            return NotImplemented
        if any(isinstance(x, torch.SymInt) for x in given):
            return _ON_SIZES[name](*given) if name in _ON_SIZES else NotImplemented
        with without_tracing():
            dtypes = (self._dtype(x.dtype) for x in node.inputs)
            scalars = (torch.tensor(x, dtype=dtype) for x, dtype in zip(given, dtypes, strict=True))
            return OPERATORS[name](*scalars, **attributes).item()

    def _branch(self, condition: Value, yes: Graph, no: Graph) -> list[Any]:
        """Unless the condition is known, both sides are computed."""
        if isinstance(known := self._values[condition.onnx], bool):
            return self.run(yes if known else no, [])
        self.run(yes, []), self.run(no, [])
        pairs = [tuple(map(self.tensor, pair)) for pair in zip(yes[1], no[1], strict=True)]
        if any(a.shape != b.shape for a, b in pairs):
            raise NotImplementedError("its branches give different shapes")
        return [torch.where(self.tensor(condition), a, b) for a, b in pairs]

    def _step(self, body: Graph, index: Any, going: Any, state: Sequence[Any]) -> list[Any]:
        """Return whether to go on, the next state and the rows. An ended loop keeps its state."""
        goes_on, *made = self.run(body, [index, going, *state])
        if not _may_end_early(body):
            return [going, *made]
        if len(made) > len(state):
            raise NotImplementedError("the length of its result depends on the data")
        going = self.tensor(body.inputs[1])
        pairs = zip(body.outputs[1:], body.inputs[2:], strict=True)
        kept = [torch.where(going, self.tensor(new), self.tensor(old)) for new, old in pairs]
        return [going & goes_on, *kept]

    def _loop(self, body: Graph, count: Any, initial: Sequence[Value]) -> list[Any]:
        state = [self._values[value.onnx] for value in initial]
        if _may_end_early(body) and count > _MOST_IDLE_STEPS:
            raise NotImplementedError("its number of steps depends on the data")
        carries_size = any(type(x) is int for x in state)
        if self._has_scan and not carries_size and not statically_known_true(count < 3):
            return self._scanned(body, count, [self.tensor(value) for value in initial])
        if not isinstance(count, int) or (count < 1 and len(body.outputs) > len(state) + 1):
            raise NotImplementedError("its loop can't be unrolled at this size")
        going, rows, names = True, [], body.outputs[len(state) + 1 :]
        for index in range(count):
            going, *made = self._step(body, index, going, state)
            state = made[: len(state)]
            rows.append([self.tensor(name) for name in names])
        return [*state, *map(torch.stack, zip(*rows, strict=True))]

    def _scanned(self, body: Graph, count: Any, initial: list[Tensor]) -> list[Any]:
        """The body gets, as arguments, all the tensors and dynamic sizes that it reads."""
        own = {x.onnx for node in body.all_nodes() for x in node.outputs}
        known: dict[object, Any] = {}
        for node, place, value in body.reads():
            if value.onnx in self._values and value.onnx not in own:
                found = known.get(value.onnx, self._values[value.onnx])
                is_data = isinstance(found, list) and place < FIRST_NUMBER.get(node.op_type, 0)
                known[value.onnx] = self.tensor(value) if is_data else found
        others = [x for x in tree_leaves(known) if isinstance(x, (Tensor, torch.SymInt))]
        ends = _may_end_early(body)
        carried = [*[self._as_tensor(True, torch.bool)] * ends, *initial]

        def step(*given: Any) -> list[Tensor]:
            state, (index, *rest) = list(given[: len(carried)]), given[len(carried) :]
            inner = Interpreter(self._device, self._has_scan, self._has_float64)
            inner._values = tree_map_only((Tensor, torch.SymInt), lambda _: rest.pop(0), known)
            made = inner._step(body, index, state.pop(0) if ends else True, state)
            results = list(zip(made, body.outputs, strict=True))[not ends :]
            return [_own_copy(inner._as_tensor(x, name.dtype)) for x, name in results]

        rows = torch.arange(count, device=self._device)
        return scan(step, [*map(_own_copy, carried)], rows, others)[ends:]


def _may_end_early(body: Graph) -> bool:
    """A body that never stops hands its second input on as its first output."""
    passes_on = next(node for node in body.nodes if node.outputs[0] is body.outputs[0])
    return passes_on.inputs[0] is not body.inputs[1]


def _own_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
