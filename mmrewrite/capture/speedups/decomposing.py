"""Decompose a program node by node, where `run_decompositions` would trace all of it twice more.

Most nodes have a translation and are copied. This takes the common programs: plain tensors, and
no write that anything else can see. For any other it gives up, and torch's own stage runs.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _detect_fake_mode_from_gm, _is_cia_op, _is_preservable_cia_op
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx import traceback as fx_traceback
from torch.fx.node import map_aggregate, map_arg
from torch.types import py_sym_types
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from mmrewrite.capture.speedups.functional_form import Unsuited, functional_copy
from mmrewrite.capture.speedups.repeated_calls import run_on_fakes

Table = Mapping[Any, Callable[..., Any]]

_KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom")


def decompose(program: ExportedProgram, table: Table) -> ExportedProgram:
    """Return `program` decomposed by `table`, or raise if only torch's own tracing can do it."""
    source, fake_mode = functional_copy(program), _detect_fake_mode_from_gm(program.graph_module)
    if fake_mode is None:
        raise Unsuited("a program without fake tensors")
    builder = _GraphBuilder(table, fake_mode.shape_env)
    with (
        fake_mode,
        enable_python_dispatcher(),
        torch._C._AutoDispatchBelowAutograd(),
        fx_traceback.preserve_node_meta(),
    ):
        for node in source.nodes:
            builder.add(node)
    graph = builder.graph
    graph.eliminate_dead_code()
    signature = program.graph_signature
    outputs = [
        dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=node.name))
        for spec, node in zip(signature.output_specs, builder.outputs, strict=True)
    ]
    return ExportedProgram(
        root=program.graph_module,  # for its meta
        graph=graph,
        graph_signature=dataclasses.replace(
            signature, input_specs=list(signature.input_specs), output_specs=outputs
        ),
        state_dict=dict(program.state_dict),
        range_constraints=program.range_constraints,
        module_call_graph=program.module_call_graph,
        example_inputs=program.example_inputs,
        constants=dict(program.constants),
    )


class _GraphBuilder(TorchDispatchMode):
    """Builds the new graph. While it is the innermost mode, operators become nodes."""

    records = True

    def __init__(self, table: Table, env: Any):
        super().__init__()
        self.table, self.env, self.graph = table, env, Graph()
        self._made: dict[Node, Any] = {}  # for each old node, its value
        self._nodes: dict[int, tuple[Node, Any]] = {}  # by the id of a tensor, which is kept alive
        self._sizes: dict[Any, Node] = {}  # by formula
        self._meta: dict[str, Any] = {}
        self.outputs: list[Node] = []

    def add(self, node: Node) -> None:
        self._meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        self._meta["from_node"] = [fx_traceback.NodeSource(node)]
        known = node.meta.get("val")
        if node.op == "placeholder":
            self._made[node] = known
            self._note(self.graph.node_copy(node), known)
            return
        given: Any = map_arg((node.args, node.kwargs), self._made.__getitem__)
        args, kwargs = given
        if node.op == "output":
            self._finish(args[0])
        elif node.target is operator.getitem:
            self._made[node] = item = self._as_known(args[0][args[1]], known)
            if torch.is_tensor(item):
                self._node_of(item).meta["from_node"] = self._meta["from_node"]
        elif not isinstance(node.target, OpOverload) or isinstance(known, py_sym_types):
            if node.users and not isinstance(known, (int, float, *py_sym_types)):
                raise Unsuited(f"a call of {node.target}")
            self._made[node] = known
            if isinstance(known, py_sym_types) and known.node.expr not in self._sizes:
                self._emit(node.target, args, kwargs, known, node.name)
        else:
            self._made[node] = self._add_operator(node, args, kwargs)

    def _add_operator(self, node: Node, args: Any, kwargs: Any) -> Any:
        """An operator that stays, with the inputs that it had, also keeps its value."""
        op, known = node.target, node.meta.get("val")
        if op in self.table or _is_always_decomposed(op):
            fx_traceback.set_current_meta(node)
        result = self._decomposed(op, args, kwargs)
        if result is not NotImplemented:
            return self._as_known(result, known)
        if _tensors(known) and all(self._made[n] is n.meta["val"] for n in node.all_input_nodes):
            self._emit(op, args, kwargs, known, node.name)
            return known
        return self._as_known(self._run(op, args, kwargs), known)

    def _as_known(self, value: Any, known: Any) -> Any:
        """Go on with the old value if it is the same, so that later nodes needn't run again."""
        if not (torch.is_tensor(value) and torch.is_tensor(known)):
            return value
        if _layout(value) != _layout(known):
            return value
        self._nodes[id(known)] = self._nodes[id(value)][0], known
        return known

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        result = self._decomposed(op, args, kwargs)
        return self._run(op, args, kwargs) if result is NotImplemented else result

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.name().startswith("aten::_assert"):
            return None  # a file can't raise an error
        if op is torch.ops.aten.as_strided_.default and _moves_nothing(*args):
            return args[0]
        steps = [op.decompose if _is_always_decomposed(op) else None, self.table.get(op)]
        for step in filter(None, steps):
            with self:
                result = step(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return NotImplemented

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = run_on_fakes(op, args, kwargs)
        if self.env.pending_fresh_unbacked_symbols:
            self.env.pending_fresh_unbacked_symbols.clear()
            raise Unsuited(f"{op} makes a new size that depends on data")
        if op._schema.is_mutable or not _tensors(result):
            raise Unsuited(f"{op} in a decomposition")
        if any(id(tensor) in self._nodes for tensor in _tensors(result)):
            result = map_aggregate(result, lambda t: t.detach() if torch.is_tensor(t) else t)
        self._emit(op, args, kwargs, result)
        return result

    def _emit(self, op: Any, args: Any, kwargs: Any, value: Any, name: str | None = None) -> Node:
        args, kwargs = map_aggregate((tuple(args), dict(kwargs)), self._node_of)  # type: ignore[misc]
        node = self.graph.create_node("call_function", op, args, kwargs, name)
        node.meta.update(self._meta, val=value)
        self._note(node, value)
        return node

    def _note(self, node: Node, value: Any) -> None:
        if isinstance(value, py_sym_types):
            self._sizes[value.node.expr] = node
        elif isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                if item is not None:
                    self._emit(operator.getitem, (node, index), {}, item)
        elif torch.is_tensor(value):
            self._nodes[id(value)] = node, value

    def _node_of(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return self._nodes[id(value)][0]
        if not isinstance(value, py_sym_types):
            return value
        formula = value.node.expr
        if not formula.free_symbols:
            return value.node.pytype(formula)
        return self._sizes.get(formula) or self._compute(formula)

    def _compute(self, formula: Any) -> Node:
        """Add the nodes that work out a size from the sizes of the inputs."""
        for node in self.graph.find_nodes(op="placeholder"):
            for dim, size in enumerate(node.meta["val"].shape):
                symbol = getattr(getattr(size, "node", None), "expr", None)
                if symbol in formula.free_symbols and symbol not in self._sizes:
                    self._emit(torch.ops.aten.sym_size.int, (node, dim), {}, size)
        tracer = torch.fx.proxy.GraphAppendingTracer(self.graph)
        given = {s: torch.fx.Proxy(self._sizes[s], tracer) for s in formula.free_symbols}
        node = next(reversed(self.graph.nodes))
        result: Node = sympy_interp(PythonReferenceAnalysis, given, formula).node
        while (node := node.next).op != "root":
            value = node.target(*map_arg(node.args, lambda argument: argument.meta["val"]))
            node.meta.update(self._meta, val=value)
        self._sizes[formula] = result
        return result

    def _finish(self, values: Any) -> None:
        """Each output needs a node of its own, as it does a name."""
        for value in values:
            node = self._node_of(value)
            if node.op == "placeholder" or node in self.outputs:
                node = self._emit(torch.ops.aten.clone.default, (node,), {}, value.clone())
            self.outputs.append(node)
        self.graph.output(tuple(self.outputs))


@functools.cache
def _is_always_decomposed(op: Any) -> bool:
    """Composite operators such as `reshape` may or may not return a view, so torch keeps none."""
    return bool(_is_cia_op(op) and not _is_preservable_cia_op(op))


def _moves_nothing(x: torch.Tensor, shape: Any, strides: Any, offset: Any = None) -> bool:
    """Global pooling marks its result as channels-last, by the strides of its axes of size 1."""
    old, new = _formulas((*x.shape, *x.stride())), _formulas((*shape, *strides))
    unused = [False] * x.ndim + [size == 1 for size in old[: x.ndim]]
    is_same = (a == b or skip for a, b, skip in zip(old, new, unused, strict=True))
    return offset is None and len(old) == len(new) and all(is_same)


def _formulas(numbers: Any) -> list[Any]:
    return [n.node.expr if isinstance(n, torch.SymInt) else n for n in numbers]


def _tensors(value: Any) -> list[torch.Tensor]:
    return [item for item in tree_leaves(value) if torch.is_tensor(item)]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, *_formulas((*tensor.shape, *tensor.stride(), tensor.storage_offset()))
