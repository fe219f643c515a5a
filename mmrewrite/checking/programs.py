"""Run a captured program node by node, also inside its branches and loops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from mmrewrite.capture.signature import to_file
from mmrewrite.checking.reference import Tensors
from mmrewrite.torch_compat.gpus import raising_on_bad_indices
from mmrewrite.torch_compat.watching import Call, is_operator

# Called before a node runs, with the values of the nodes before it in its own graph.
Visit = Callable[[Node, Mapping[Node, Any]], None]


def walk(
    module: GraphModule,
    tensors: Tensors,
    visit: Visit,
    through: Callable[[Call], Any] = Call.run,
    keep: bool = False,
) -> Any:
    """Run `module` on a model's inputs.

    With `keep`, conditions and what they were computed from stay after their last use.
    """
    with raising_on_bad_indices():
        return _Walker(module, visit, through, keep)(*(to_file(t).clone() for t in tensors))


def call_of(node: Node, values: Mapping[Node, Any]) -> Call:
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return Call(node.target, tuple(args), dict(kwargs))  # type: ignore[arg-type]


def _is_activation(value: Any) -> bool:
    """Whether a value can be no condition, and no subgraph of a branch."""
    if isinstance(value, torch.Tensor):
        return value.dtype is not torch.bool and value.numel() != 1
    return not isinstance(value, (bool, _Walker))


class _Walker(Interpreter):
    """It stands in for a subgraph, too."""

    def __init__(
        self, module: GraphModule, visit: Visit, through: Callable[[Call], Any], keep: bool
    ):
        super().__init__(module)
        self.visit, self.through, self.keep, self.meta = visit, through, keep, module.meta
        self.extra_traceback = False

    def __call__(self, *args: Any) -> Any:
        self.kept: dict[Node, Any] = {}
        return self.run(*args)

    def run_node(self, node: Node) -> Any:
        value = self._compute(node)
        if self.keep and not _is_activation(value):
            self.kept.update({each: self.env[each] for each in node.all_input_nodes})
            self.kept[node] = value
        return value

    def _compute(self, node: Node) -> Any:
        if node.op == "call_function":
            self.visit(node, ChainMap(self.env, self.kept))
            if is_operator(node.target):
                return self.through(call_of(node, self.env))
        value = getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))
        if isinstance(value, GraphModule):
            return _Walker(value, self.visit, self.through, self.keep)
        return value
