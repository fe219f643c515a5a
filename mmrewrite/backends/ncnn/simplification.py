"""A program of fixed sizes as a module for pnnx: constants are folded, and the rest is layers."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from mmrewrite.backends.ncnn.layers import LAYERS, MOST_AXES, keep_shape, name_of, shape_of
from mmrewrite.backends.ncnn.recurrent import Recurrence, is_convertible_recurrence
from mmrewrite.torch_compat.export_program import runnable

# An operator -> the argument of which it reads only the shape or the dtype.
_NOT_READ = {
    **dict.fromkeys(("new_zeros", "new_ones", "new_full", "new_empty"), 0),
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "empty_like", "sym_size"), 0),
    **dict.fromkeys(("type_as", "expand_as", "view_as", "reshape_as"), 1),
}


class Simplified(torch.nn.Module):
    def __init__(self, program: torch.export.ExportedProgram):
        super().__init__()
        module = runnable(program)
        if _writes_through_aliases(_varying(module.graph)):
            module = runnable(program.run_decompositions({}))
        self.nodes, self.training = _varying(module.graph), False
        self.results: Any = module.graph.output_node().args[0]
        self.constants: dict[Node, Any] = {}
        varying = set(self.nodes)
        computed = _computed(module, varying)
        values = {node: value for node, value in computed.items() if node not in varying}
        for node in module.graph.nodes:
            keep_shape(node, computed.get(node, node.meta.get("val")), node in values)
        for node in self.nodes:
            if is_convertible_recurrence(node, values):
                self.add_module(f"r_{node.name}", Recurrence(node, values))
        for user in (*self.nodes, module.graph.output_node()):
            for node in (node for node in user.all_input_nodes if node in values):
                if torch.is_tensor(values[node]):
                    self.register_buffer(f"c_{node.name}", values[node].detach().contiguous())
                else:
                    self.constants[node] = values[node]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs, values = iter(tensors), dict(self.constants)

        def read(node: Node) -> Any:
            return values[node] if node in values else getattr(self, f"c_{node.name}")

        def whole(node: Node) -> Any:
            return _shaped(read(node), node)

        for node in self.nodes:
            if node.op == "placeholder":
                values[node] = next(inputs)
            elif recurrent := getattr(self, f"r_{node.name}", None):
                values[node] = recurrent.run(*map_arg(node.args[:2], whole))
            elif not name_of(node).startswith("_assert"):
                args, kwargs = map_arg((node.args, node.kwargs), read)
                layer = LAYERS.get(name_of(node))
                result = layer(node, *args, **kwargs) if layer else NotImplemented
                if result is NotImplemented:
                    args, kwargs = map_arg((node.args, node.kwargs), whole)
                    result = node.target(*args, **kwargs)  # type: ignore[operator]
                values[node] = _shaped(result, node, MOST_AXES)
        return tuple(map(whole, self.results))


def _shaped(value: Any, node: Node, most_axes: float = math.inf) -> Any:
    if not torch.is_tensor(value) or len(shape := shape_of(node)) > most_axes:
        return value
    return value if list(map(int, value.shape)) == shape else value.reshape(shape)


def _read_by(node: Node) -> list[Node]:
    read: list[Node] = []
    args = [arg for place, arg in enumerate(node.args) if place != _NOT_READ.get(name_of(node))]
    map_arg((args, node.kwargs), read.append)
    return read


def following_data(program: torch.export.ExportedProgram) -> Node | None:
    """Return the first node with a size, a number or a branch that can't be folded."""
    for node in _varying(runnable(program).graph):
        is_cut = name_of(node) in ("slice", "select", "narrow")  # at constants, if it comes first
        is_open = node.meta.get("unbacked_bindings") and not is_cut
        if is_open or str(node.target) in ("cond", "while_loop"):
            return node
    return None


def _varying(graph: torch.fx.Graph) -> list[Node]:
    """The nodes that follow the inputs, or chance."""
    found: dict[Node, None] = {}
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_source = node.op == "placeholder" or (is_random and "rand" in name_of(node))
        if node.op != "output" and (is_source or not found.keys().isdisjoint(_read_by(node))):
            found[node] = None
    return list(found)


def _writes_through_aliases(varying: list[Node]) -> bool:
    """A write whose effect is seen only through its result is as good as a new tensor."""
    writes = (node for node in varying if str(node.target).rpartition(".")[0].endswith("_"))
    for target in (node.args[0] for node in writes):
        if not isinstance(target, Node) or target not in varying or len(target.users) > 1:
            return True
        while target.target is operator.getitem or getattr(target.target, "is_view", False):
            target = target.all_input_nodes[0]
            if len(target.users) > 1:
                return True
    return False


def _computed(module: torch.fx.GraphModule, varying: set[Node]) -> dict[Node, Any]:
    """Return the constants, and for some varying nodes a value of the right shape.

    A size that is read from a constant is a symbol in the program, so then all is run, on zeros.
    """
    interpreter, nodes = torch.fx.Interpreter(module), module.graph.nodes
    has_symbols = any(node.meta.get("unbacked_bindings") for node in nodes)
    with torch.no_grad():
        for node in nodes:
            is_needed = has_symbols and node.op != "placeholder" and "_assert" not in name_of(node)
            if node.op != "output" and (node not in varying or is_needed):
                for each in set(node.all_input_nodes) - interpreter.env.keys():
                    like = each.meta["val"]
                    interpreter.env[each] = torch.zeros(like.shape, dtype=like.dtype)
                interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env
