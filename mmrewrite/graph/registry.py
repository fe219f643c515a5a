"""Graph rules: passes and pattern/replacement pairs, on the captured program or the ONNX graph."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mmrewrite.core.activation import Lowering
from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import DEFAULT, Rule
from mmrewrite.core.selection import Binding, Tier, tier_of
from mmrewrite.core.targets import label_of
from mmrewrite.errors import RewriteError, RuleError, did_you_mean, summarize

STAGES = ("program", "decomposed", "onnx")
PATTERN_STAGES = ("program", "onnx")


class GraphRewriter:
    """The first argument of a graph rule. Extra keywords of the decorator and context are on it."""

    def __init__(self, binding: Binding, lowering: Lowering):
        activation = lowering.activation
        vars(self).update({**activation.options, **binding.rule.options})
        self.cfg = activation.env.cfg
        self.backend = activation.env.backend
        self.exporter = lowering.exporter
        self.wanted_opset = lowering.wanted_opset or lowering.opset
        self._record, self._lowering = binding.record, lowering

    @property
    def opset(self) -> int | None:
        """The opset of the ONNX graph as a rule sees it. The file's may be lower."""
        return self._lowering.opset

    def note(self, text: str) -> None:
        """Put a remark in the report, such as why a match was left alone."""
        if text not in self._record.notes:
            self._record.notes += (text,)


class GraphRegistry(Registry):
    """The rules that edit a captured program or an ONNX model.

    They run in ascending `order`; among equals, a user's come first, then as declared.
    """

    kind = "graph"
    order = 60

    def register_pass(
        self, on: str, backend: str = DEFAULT, *, order: int = 0, **options: Any
    ) -> Callable[[Body], Body]:
        """Declare `body(rewriter, model)`, which edits a whole graph.

        `on` is "program" (the `ExportedProgram` as captured), "decomposed" (the same after
        decomposition, without in-place operators) or "onnx" (the `onnx_ir.Model`). The body edits
        in place and returns how many changes it made, or returns another program or model.
        """
        _check_placement(on, STAGES, order)
        return self.declare(on, backend, on=on, order=order, **options)

    def register_pattern(
        self,
        pattern: Callable[..., Any],
        backend: str = DEFAULT,
        *,
        on: str = "program",
        example: Sequence[Any] | Callable[[], Sequence[Any]] | None = None,
        order: int = 0,
        **options: Any,
    ) -> Callable[[Body], Body]:
        """Declare a replacement for each place that computes `pattern`.

        On "program", `pattern(x, ...)` and `body(rewriter, x, ...)` are torch code, and `example`
        holds arguments on which the pattern can run. On "onnx" they are `pattern(op, x, ...)` and
        `body(rewriter, op, x, ...)`, as in onnxscript's rewriter. A body declines with None.
        """
        _check_placement(on, PATTERN_STAGES, order)
        if not inspect.isfunction(pattern):
            raise RuleError(f"A pattern is a Python function, not {pattern!r}.")
        label = f"{on}:{label_of(pattern)}"
        if pattern.__name__ == "<lambda>":
            label += f":{pattern.__code__.co_firstlineno}"
        return self.declare(
            label, backend, on=on, order=order, pattern=pattern, example=example, **options
        )

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        """Replacements for one pattern compete. Different passes never do."""
        pattern = rule.options.get("pattern")
        return Target((rule.options["on"], pattern or rule.definition), pattern)

    def lower(self, bindings: Sequence[Binding], lowering: Lowering) -> None:
        passes = {
            "program": lowering.program_passes,
            "decomposed": lowering.decomposed_passes,
            "onnx": lowering.onnx_passes,
        }
        for binding in sorted(bindings, key=lambda b: (b.rule.options["order"], -tier_of(b.rule))):
            is_for_translation = binding.rule.options["on"] != "onnx" and binding.rule.ir == "onnx"
            is_shipped = tier_of(binding.rule) is Tier.BUILTIN
            if is_for_translation and is_shipped and lowering.exporter == "torchscript":
                binding.record.set_aside("skipped", "the TorchScript exporter doesn't need it")
                continue
            rewriter = GraphRewriter(binding, lowering)
            passes[binding.rule.options["on"]].append(functools.partial(_run, binding, rewriter))


def _check_placement(on: object, stages: Sequence[str], order: object) -> None:
    if on not in stages:
        hint = did_you_mean(on, stages) or f" Use {' or '.join(map(repr, stages))}."
        raise RuleError(f"This kind of graph rule can't run on {on!r}.{hint}")
    if not isinstance(order, int):
        raise RuleError(f"order must be an integer, not {order!r}.")


def _run(binding: Binding, rewriter: GraphRewriter, model: Any) -> Any:
    rule, record = binding.rule, binding.record
    try:
        model, changes = _edit(binding, functools.partial(rule.body, rewriter), model)
        if changes and rule.options["on"] != "onnx":
            model.graph.lint()
            model.graph_module.recompile()
        elif changes:
            _make_names_unique(model)
    except RewriteError:
        raise
    except Exception as error:
        raise RuleError(
            f"The graph rule {rule} failed ({summarize(error)}). Correct it, or switch it off "
            f"with rewrite_config.disable=[{rule.name!r}]."
        ) from error
    for _ in range(changes):
        record.fire()
    if not record.calls:
        record.set_aside("idle", "it found nothing to change")
    return model


def _make_names_unique(model: Any) -> None:
    """A new value may be given a name that a subgraph has, and a runtime may mix the two up."""
    if next(iter(model.graph.subgraphs()), None) is not None:
        from onnx_ir.passes.common import NameFixPass

        NameFixPass()(model)


def _edit(binding: Binding, body: Callable[..., Any], model: Any) -> tuple[Any, int]:
    """Apply one rule, and return the program or model to go on with and the number of changes."""
    pattern, options = binding.target, binding.rule.options
    if pattern is not None and options["on"] == "onnx":
        from mmrewrite.graph.onnx_patterns import replace_in_model

        return model, replace_in_model(model, pattern, body)
    if pattern is not None:
        from mmrewrite.graph.program_patterns import replace_in_program

        return model, replace_in_program(model, pattern, body, options["example"])
    result = body(model)
    if isinstance(result, int):
        return model, int(result)
    if result is None:  # it doesn't say, so blame must consider it
        return model, 1
    if isinstance(result, type(model)):
        return result, 1
    raise TypeError(
        f"a pass returns a count or a {type(model).__name__}, not a {type(result).__name__}"
    )


GRAPH_REWRITERS = GraphRegistry()
