"""Passes on the exported ONNX graph. Each leaves alone whatever it isn't sure of."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from mmrewrite.core.conditions import Checker
from mmrewrite.core.environment import Environment, section
from mmrewrite.core.registry import Body
from mmrewrite.graph.registry import GRAPH_REWRITERS
from mmrewrite.onnx.builder.replacement import replace_nodes


@dataclass(frozen=True)
class Optimizing(Checker):
    """Holds unless the config says `optimize=False`."""

    def check(self, env: Environment) -> bool:
        sections = (section(env.cfg, name) for name in ("onnx_config", "ir_config"))
        return all(options.get("optimize") in (None, True) for options in sections)


def node_rule(*op_types: str, backend: str, order: int) -> Callable[[Body], Body]:
    """Declare `rule(g, *inputs)` as a pass that replaces nodes of these types: `replace_nodes`."""

    def declare(rule: Body) -> Body:
        run = functools.wraps(rule)(lambda rewriter, model: replace_nodes(model, op_types, rule))
        GRAPH_REWRITERS.register_pass("onnx", backend, order=order)(run)
        return rule

    return declare
