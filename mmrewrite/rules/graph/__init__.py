"""Passes on the exported ONNX graph. Each leaves alone whatever it isn't sure of."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from mmrewrite.core.conditions import Checker
from mmrewrite.core.environment import Environment, section
from mmrewrite.core.registry import Body
from mmrewrite.graph.registry import GRAPH_REWRITERS
from mmrewrite.onnx.builder.replacement import replace_nodes
from mmrewrite.onnx.releases import Limits

CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators


@dataclass(frozen=True)
class Optimizing(Checker):
    """Holds unless the config says `optimize=False`."""

    def check(self, env: Environment) -> bool:
        sections = (section(env.cfg, name) for name in ("onnx_config", "ir_config"))
        return all(options.get("optimize") in (None, True) for options in sections)


@dataclass(frozen=True)
class NonStandardAllowed(Checker):
    """Holds unless `portable` or `runtime_version` keeps an operator out of the file.

    `operator` is like "com.microsoft::Gelu". `since` is the first release of ONNX Runtime that has
    the inputs and attributes which the rule gives it, if those came later than the operator.
    """

    operator: str
    since: str | None = None

    def check(self, env: Environment) -> bool:
        return Limits.in_config(env.cfg).allow(self.operator, since=self.since)


def backend_setting(cfg: object, name: str) -> object:
    """Return a key of `backend_config`, or of its `common_config`."""
    given = section(cfg, "backend_config")
    return given.get(name) or section(given, "common_config").get(name)


def runs_on_cpu(cfg: object) -> bool:
    """Whether the config names no execution provider but the CPU's."""
    named = re.findall(r"(\w+)ExecutionProvider", str(backend_setting(cfg, "providers")))
    return set(named) <= {"CPU"}


def node_rule(*op_types: str, backend: str, order: int) -> Callable[[Body], Body]:
    """Declare `rule(g, *inputs)` as a pass that replaces nodes of these types: `replace_nodes`."""

    def declare(rule: Body) -> Body:
        run = functools.wraps(rule)(lambda rewriter, model: replace_nodes(model, op_types, rule))
        GRAPH_REWRITERS.register_pass("onnx", backend, order=order)(run)
        return rule

    return declare
