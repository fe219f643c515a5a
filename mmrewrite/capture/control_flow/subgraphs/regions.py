"""Cut stretches of the graph that `torch.export` is recording out into subgraphs.

A region is traced in line, so it may use any tensor, parameter or submodule, and write in place.
Whatever it took from outside becomes an operand. Its nodes leave the main graph at the end.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental import proxy_tensor, symbolic_shapes

from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.control_flow.subgraphs.aliases import Aliases, written_by
from mmrewrite.capture.control_flow.subgraphs.flow_operators import (
    SUBGRAPH_META,
    SubgraphMeta,
    TensorMeta,
    make_fakes,
)
from mmrewrite.capture.control_flow.subgraphs.size_facts import Expr, Facts, Point
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.torch_compat.fake_kernels import is_fake
from mmrewrite.torch_compat.size_formulas import compute
from mmrewrite.torch_compat.tracing import storage_of, unobserved

aten = torch.ops.aten
_DEPTH = "_mmrewrite_regions"
_LEAK = (
    "a tensor that was computed in a branch or loop is kept where the conversion doesn't look, "
    "such as in a global or an iterator. Keep it in a variable or an attribute"
)
_LOST = (
    "this writes in place to a tensor that is the same as another on only some paths. "
    "Make a new tensor, as in `x = x + y`, or clone it first"
)


class Unsupported(Exception):
    """The code is outside the subset of control flow that can be converted."""

    def __init__(self, reason: str, node: Node | None = None):
        super().__init__(reason)
        self.meta = node.meta if node else {}  # has the line, if the traceback doesn't


def regions_left_by(error: BaseException) -> int:
    """Count the sides of branches and the bodies of loops that an error has come out of."""
    return int(vars(error).get(_DEPTH, 0))


def known_value(tensor: torch.Tensor) -> Any:
    """The value of a one-element tensor that was made from constants alone, or else None."""
    constant = getattr(tensor, "constant", None)
    if constant is None:
        return None
    with untraced():
        return constant.item()


def meta_of(value: torch.Tensor | Node) -> TensorMeta:
    """Return the dtype, device and size formulas of a tensor, or of a node's."""
    tensor = _value(value) if isinstance(value, Node) else value
    return TensorMeta(tensor.dtype, tensor.device, tuple(map(size_facts.expr_of, tensor.shape)))


class Recording:
    """The trace under way. `guards` are what its regions assumed, each under its condition."""

    def __init__(self) -> None:
        self.tracer, self.fake_mode = _tracer(), torch._guards.detect_fake_mode()
        self.env = size_facts.current_env()
        self.facts, self.path = Facts(), sympy.true
        self.guards: list[Any] = []
        self.retired: set[Node] = set()
        self._parameters: dict[int, Node] = {}
        self.aliases = Aliases()
        self.depth = 0  # how many regions are open

    def symbols(self) -> frozenset[Any]:
        """The symbols that exist now. Those of a region that is opened next are not among them."""
        return frozenset(self.env.var_to_range)

    def can_compute(self, expr: Expr) -> bool:
        """Whether the graph has a value for each symbol. A boolean's `item()` has none."""
        return bool(self.env.replace(expr).free_symbols <= self.tracer.sympy_expr_tracker.keys())

    def number(self, expr: Expr) -> Any:
        """Compute a sympy expression at this place in the graph."""
        expr = self.env.replace(expr)
        tracked = self.tracer.sympy_expr_tracker
        if not self.can_compute(expr):
            raise Unsupported(
                "a size that is needed here can't be computed from the inputs. "
                "Take it from the shape of a tensor"
            )
        values = {symbol: tracked[symbol].value for symbol in expr.free_symbols}
        return compute(expr, values)

    def assume(self, condition: Expr) -> None:
        """Leave a condition on sizes for the check to test, without drawing on it."""
        guard = size_facts.new_guard(self.env, condition)
        self.guards.append(size_facts.conditional(guard, self.path))

    def conditional_guards(self) -> list[Any]:
        """Return the regions' guards that depend on a size."""
        return [guard for guard in self.guards if guard.expr.free_symbols]

    def node(self, tensor: torch.Tensor) -> Node:
        """Return the node that holds a tensor's present value."""
        return proxy_tensor.get_proxy_slot(tensor, self.tracer).proxy.node

    def call(self, operator: Any, args: Sequence[Any], metas: Sequence[TensorMeta]) -> list[Any]:
        """Record a call whose arguments are nodes and subgraphs, and return its results."""
        named = tuple(
            self._attach(item) if isinstance(item, GraphModule) else item for item in args
        )
        node = self.tracer.create_node("call_function", operator, named, {})
        return list(self._track(make_fakes(self.fake_mode, metas), node))

    def write_back(self, operand: Node, result: torch.Tensor) -> None:
        """Record that `result` is copied into `operand`, which a subgraph changed in place."""
        args = (operand, self.node(result))
        node = self.tracer.create_node("call_function", aten.copy_.default, args, {})
        node.meta["val"] = operand.meta["val"]

    def marker(self) -> Node:
        """Return a node that nothing uses, for a later refusal to name the line that is running."""
        return self.node(torch.empty(0))

    def last_node(self) -> Node:
        return next(iter(reversed(self.tracer.graph.nodes)))

    def parameters(self, metas: Sequence[TensorMeta]) -> list[torch.Tensor]:
        """Make tensors that stand for a loop body's inputs."""
        with self.env.ignore_fresh_unbacked_symbols():
            fakes = make_fakes(self.fake_mode, metas)
        for fake in fakes:
            node = self.tracer.create_node("call_function", aten.empty.memory_format, ([],), {})
            self._parameters[id(self._track(fake, node))] = node
        return list(fakes)

    def stand_in(self, node: Node) -> Any:
        """Return a value with no history, whose uses are recorded as uses of `node`."""
        value = _value(node)
        if not isinstance(value, torch.Tensor):
            return value
        with proxy_tensor.disable_proxy_modes_tracing(), unobserved():
            return self._track(value.detach(), node)

    def parameter_node(self, parameter: torch.Tensor) -> Node:
        """Return the node that made a loop's parameter, whatever has written to it since."""
        return self._parameters[id(parameter)]

    def _track(self, value: Any, node: Node) -> Any:
        with proxy_tensor.disable_proxy_modes_tracing(), unobserved():
            proxy = Proxy(node, self.tracer)
            return proxy_tensor.track_tensor_tree(value, proxy, constant=None, tracer=self.tracer)

    def _attach(self, subgraph: GraphModule) -> Node:
        name = self.tracer.get_fresh_qualname("subgraph")
        self.tracer.root.register_module(name, subgraph)
        return self.tracer.create_node("get_attr", name, (), {})

    def finish(self, outputs: Iterable[torch.Tensor]) -> None:
        """Take the regions' nodes out of the main graph, but for sizes that it went on to use."""
        graph, tracked = self.tracer.graph, self.tracer.tensor_tracker
        returned = {self.node(tensor) for tensor in outputs if tensor in tracked}
        if write := self.aliases.lost_write(graph, returned):
            raise Unsupported(_LOST, write)
        for node in reversed(graph.nodes):
            if node in self.retired and not node.users and node not in returned:
                graph.erase_node(node)
            elif node in self.retired and _is_computed_tensor(node):
                raise Unsupported(_LEAK, next(iter(node.users), node))


class Region:
    """One side of a branch, or a loop's body. It can be opened again, to add its results."""

    def __init__(self, recording: Recording, condition: Expr = None, hints: Point | None = None):
        self.recording, self.path = recording, recording.path
        self.nodes: list[Node] = []
        self.guards: list[Any] = []
        conditions = [] if condition is None else size_facts.consequences(recording.env, condition)
        self.facts = recording.facts.plus(conditions, hints)
        if condition is not None and not size_facts.follows_data(condition):
            self.path = sympy.And(self.path, condition)
        self._own: set[Node] = set()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Record the block's nodes as this region's, with its facts in force."""
        recording, tracer = self.recording, self.recording.tracer
        outer = (recording.facts, recording.path, recording.guards)
        tensors, symbols = list(tracer.tensor_tracker.items()), dict(tracer.sympy_expr_tracker)
        last = next(iter(reversed(tracer.graph.nodes)), None)
        recording.facts, recording.path, recording.guards = self.facts, self.path, self.guards
        recording.depth += 1
        try:
            with size_facts.supposing(recording.fake_mode, self.facts) as learned:
                yield
            self.facts = self.facts.plus([*(g.expr for g in learned.guards), *learned.checks])
            self.guards += [size_facts.conditional(guard, self.path) for guard in learned.guards]
        except Exception as error:
            vars(error)[_DEPTH] = regions_left_by(error) + 1
            raise
        finally:
            recording.facts, recording.path, recording.guards = outer
            recording.depth -= 1
            recording.env.pending_fresh_unbacked_symbols.clear()
            self._claim_nodes_after(last)
            tracer.sympy_expr_tracker.update(symbols)
            written = self.written()
            for tensor, slot in tensors:  # an operator that returns its input has renamed it
                if written and storage_of(tensor) in written:
                    slot, vars(tensor)["constant"] = dataclasses.replace(slot, constant=None), None
                tracer.tensor_tracker[tensor] = slot
            self._forget_constants({id(tensor) for tensor, _ in tensors})

    def _forget_constants(self, known: set[int]) -> None:
        """`to` may return a constant of the model as it is, and so name it by a node in here."""
        tracked = self.recording.tracer.tensor_tracker
        for tensor in [t for t in tracked if id(t) not in known and not is_fake(t)]:
            del tracked[tensor]

    def _claim_nodes_after(self, last: Node | None) -> None:
        added = []
        for node in reversed(self.recording.tracer.graph.nodes):
            if node is last:
                break
            added.append(node)
        self.nodes += reversed(added)
        self._own |= set(added) - self.recording.retired
        self.recording.retired.update(added)

    def written(self) -> set[Any]:
        """The storages that the region writes to."""
        return {storage_of(_value(target)) for node in self._own for target in written_by(node)}

    def needed(self, outputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Return the nodes that the outputs and the writes depend on: inside it, and outside."""
        inside, found = set(self.nodes), {}
        pending = [*outputs, *(n for n in self.nodes if n in self._own and written_by(n))]
        while pending:
            node = pending.pop()
            if node not in found:
                found[node] = node in inside and not _is_constant(node)
                pending += node.all_input_nodes if found[node] else ()
        nodes = [node for node in self.nodes if found.get(node)]
        if any(_is_computed_tensor(node) for node in nodes if node not in self._own):
            raise Unsupported(_LEAK)
        operands = [node for node, is_inside in found.items() if not is_inside]
        return nodes, operands

    def operands(self, outputs: Sequence[Node], outer: frozenset[Any]) -> list[Node]:
        """Return the outside nodes that the region uses, and those of its sizes' symbols."""
        nodes, operands = self.needed(outputs)
        values = [_value(node) for node in (*nodes, *operands)]
        sizes = [n for value in values for n in getattr(value, "shape", [value])]
        sized = [n for n in sizes if isinstance(n, size_facts.SYMBOLIC)]
        tracked = self.recording.tracer.sympy_expr_tracker
        symbols = sorted(symbolic_shapes.free_symbols(sized) & outer & tracked.keys(), key=str)
        return [*operands, *(tracked[symbol].proxy.force().node for symbol in symbols)]

    def changed(self, operands: Sequence[Node]) -> list[Node]:
        """Those of `operands` that the region writes to."""
        written = self.written()
        changed = [node for node in operands if storage_of(_value(node)) in written]
        storages = {storage_of(_value(node)) for node in changed}
        if len(storages) < len(changed):
            raise Unsupported(
                "a tensor is changed in place here and also used through a view. "
                "Take the view inside the branch or loop"
            )
        for node in self._own:
            reshapes = torch.Tag.inplace_view in getattr(node.target, "tags", ())
            if reshapes and storage_of(_value(node)) in storages:
                raise Unsupported(
                    f"{node.target} changes the shape of a tensor from outside the branch or loop. "
                    "Assign the result of its form without the underscore"
                )
        return changed

    def cut(
        self, inputs: Sequence[Node], outputs: Sequence[Node], known: SubgraphMeta
    ) -> GraphModule:
        """Copy the region. It works on a copy of each input that it changes or returns."""
        graph, copies, written = Graph(), {}, self.written()
        for index, node in enumerate(inputs):
            copies[node] = graph.placeholder(f"operand_{index}")
            copies[node].meta["val"] = _value(node)
        for node in inputs:
            if node in outputs or storage_of(_value(node)) in written:
                copies[node] = graph.call_function(aten.clone.default, (copies[node],))
                copies[node].meta.update(val=_value(node), nn_module_stack={})
        for node in self.needed(outputs)[0]:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        subgraph = GraphModule(self.recording.tracer.root, graph)
        subgraph.meta[SUBGRAPH_META] = known
        self.recording.guards += self.guards
        return subgraph


def _tracer() -> proxy_tensor.PythonKeyTracer:
    mode = proxy_tensor.get_proxy_mode()
    assert mode and isinstance(mode.tracer, proxy_tensor.PythonKeyTracer)
    return mode.tracer


def _value(node: Node) -> Any:
    if _is_constant(node) and not isinstance(node.meta.get("val"), torch._subclasses.FakeTensor):
        real = getattr(_tracer().root, str(node.target))
        mode = torch._guards.detect_fake_mode()
        return mode and mode.from_tensor(real, static_shapes=True)
    return node.meta.get("val")


def _is_constant(node: Node) -> bool:
    return node.op == "get_attr" and not str(node.target).startswith("subgraph")


def _is_computed_tensor(node: Node) -> bool:
    return node.op == "call_function" and not isinstance(_value(node), size_facts.SYMBOLIC)
