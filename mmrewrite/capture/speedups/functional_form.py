"""Take the in-place operations and the mode regions out of a captured graph, without tracing it.

y = x.relu_()        becomes  y = x.relu()
x[:, a:b].copy_(v)   becomes  x = slice_scatter(x, copy(x[:, a:b], v), 1, a, b)
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter, aten.select.int: aten.select_scatter}


class Unsuited(Exception):
    """The program has something in it that only torch's own tracing handles."""


def functional_copy(program: ExportedProgram) -> Graph:
    """Return a copy of the program's graph in which nothing is written to."""
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise Unsuited("an output that is not the model's")
    graph = Graph()
    graph.output(_copy(program.graph_module, graph, {}))
    for node in graph.nodes:
        _require_plain(node)
    groups = _sharing_memory(graph)
    for node in list(graph.nodes):
        if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
            _remove_write(node, groups[node])
    return graph


def _copy(module: Any, graph: Graph, copies: dict[Node, Any]) -> Any:
    """Copy a module's nodes, with the bodies of its regions in line, and return its outputs."""
    for node in module.graph.nodes:
        if node.op == "output":
            return torch.fx.map_arg(node.args[0], copies.__getitem__)
        if node in copies or node.op == "get_attr":
            continue
        if (first := _start_of_region(node)) is not None:
            body, *given = node.args[first:]
            body = getattr(module, body.target)
            inputs = body.graph.find_nodes(op="placeholder")
            values = torch.fx.map_arg(given, copies.__getitem__)
            copies[node] = _copy(body, graph, dict(zip(inputs, values, strict=True)))
        elif node.target is operator.getitem and isinstance(copies[node.args[0]], (list, tuple)):
            copies[node] = copies[node.args[0]][node.args[1]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    raise Unsuited("a graph without an output")


def _start_of_region(node: Node) -> int | None:
    """For a `no_grad` block, or one that turns autocast off: which argument is its body."""
    name = getattr(node.target, "__name__", "")
    if name == "wrap_with_set_grad_enabled":
        return 1
    if name == "wrap_with_autocast" and not node.args[2]:
        return 4
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        raise Unsuited(name)
    return None


def _require_plain(node: Node) -> None:
    if node.meta.get("unbacked_bindings") and not torch.is_tensor(node.meta["val"]):
        raise Unsuited("a number that depends on data")
    for value in tree_leaves(node.meta.get("val")):
        if torch.is_tensor(value) or node.op == "placeholder":
            is_dense = type(value) is FakeTensor and value.layout == torch.strided
            if not is_dense or value.is_complex() or value.is_quantized:
                raise Unsuited("a tensor that is not dense and real")


def _sharing_memory(graph: Graph) -> dict[Node, list[Node]]:
    """Group the nodes that share memory in the example, or may by their operator's schema."""
    groups: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not torch.is_tensor(value := node.meta.get("val")):
            continue  # the items of a tuple have nodes of their own
        keys: list[Any] = [value.untyped_storage()._cdata]
        returns = node.target._schema.returns if isinstance(node.target, OpOverload) else ()
        if any(result.alias_info for result in returns):
            keys.append(node.args[0])
        group = groups[node] = max((groups[key] for key in keys), key=len, default=[])
        group.append(node)
        for key in keys:
            if (other := groups[key]) is not group:
                group += other
                moved = [name for name, found in groups.items() if found is other] if other else []
                groups.update(dict.fromkeys([key, *moved], group))
    return groups


def _remove_write(node: Node, group: list[Node]) -> None:
    """Compute the written part anew, and put it back into each tensor that it was sliced from."""
    target, graph = node.args[0], node.graph
    assert isinstance(target, Node)
    node.target = _out_of_place(node)
    if any(_is_taken_apart_after(node, member) for member in group):
        raise Unsuited("a write between a split and the use of its parts")
    renewed, made = {target: node}, [node]
    while target.target in _SCATTERS and not target.kwargs:
        base, *where = target.args
        assert isinstance(base, Node)
        with graph.inserting_after(made[-1]):
            whole = graph.call_function(_SCATTERS[target.target].default, (base, made[-1], *where))
        whole.meta = {**node.meta, "val": _anew(base)}
        renewed[base], target = whole, base
        made.append(whole)
    for member in group:
        if member.op == "placeholder":
            raise Unsuited("a write to an input or a weight")
        if member < node and member not in renewed and any(user > node for user in member.users):
            raise Unsuited("a write that another view can see")
    last = made[-1]
    for old, new in renewed.items():
        old.replace_all_uses_with(new, lambda user: user > last)
    group += made[1:]


def _is_taken_apart_after(write: Node, member: Node) -> bool:
    return member.target is operator.getitem and member.all_input_nodes[0] < write < member


def _anew(node: Node) -> torch.Tensor:
    value: torch.Tensor = node.meta["val"]
    return value.detach()


def _out_of_place(node: Node) -> Any:
    """The operator that returns what `node`'s writes to its first argument."""
    op: Any = node.target
    schema, name = op._schema, op._opname
    writes = [bool(item.alias_info and item.alias_info.is_write) for item in schema.arguments]
    changes_shape = torch.Tag.inplace_view in op.tags and name != "detach_"
    if op.namespace != "aten" or not name.endswith("_") or any(writes[1:]) or changes_shape:
        raise Unsuited(str(op))
    if name.startswith("__"):
        name = name.replace("__i", "__") + "_"
    twin = getattr(getattr(aten, name[:-1], None), op._overloadname, None)
    if twin is None or _parameters(twin) != _parameters(op):
        raise Unsuited(str(op))
    dtypes = {getattr(given.meta["val"], "dtype", None) for given in node.all_input_nodes} - {None}
    keeps_dtype = name in ("copy_", "fill_", "masked_fill_") or name.startswith(("index", "scat"))
    compares = name in ("eq_", "ne_", "lt_", "le_", "gt_", "ge_") or name.startswith("logical")
    if compares or (len(dtypes) > 1 and not keeps_dtype):
        raise Unsuited(f"{op} casts its result")
    return twin


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    """Those after the tensor, which `dropout_` calls "self" and `dropout` "input"."""
    return [(item.name, str(item.type)) for item in op._schema.arguments[1:]]
