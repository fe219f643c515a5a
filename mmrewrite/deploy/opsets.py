"""Capture a function for the config's opset, or else for the lowest above it that works.

The graph of `torch.export` is lowered to that opset. Below opset 18, TorchScript's tracer is the
second choice: for rules that were written for it, and for what the first can't reach.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace

from mmrewrite.capture.forms import ONNX
from mmrewrite.capture.locations import at, line_of_model, line_of_onnx_node
from mmrewrite.core.report import RuleReport
from mmrewrite.core.sections import add_section, collecting_sections
from mmrewrite.core.selection import Tier, tier_of
from mmrewrite.deploy.records import CapturedFunction, PreparedFunction
from mmrewrite.deploy.stages.capture import FurtherState, capture
from mmrewrite.deploy.state import numbers_in
from mmrewrite.errors import ExportError, RewriteError, RuleError
from mmrewrite.onnx import opaque_call
from mmrewrite.onnx.exporter import LOWEST_OPSET
from mmrewrite.rewriters.symbolic_lowering import symbolic_replaced_by
from mmrewrite.torch_compat.export_program import has_control_flow
from mmrewrite.torch_compat.fx_nodes import nodes_of


def capture_for_opset(function: PreparedFunction, may_trace: bool) -> CapturedFunction:
    """Capture `function`. The result has a `warning` if its opset is above the config's."""
    may_trace = may_trace and _tracer_serves(function)
    context = function.request.context()
    try:
        with collecting_sections() as sections:
            captured = capture(function, context=context)
    except FurtherState:
        raise
    except (ExportError, RuleError):
        if may_trace and not _is_built_in_task(context.report) and (traced := _traced(function)):
            return traced
        raise
    if may_trace and _prefers_tracer(captured) and (traced := _traced(function)):
        return replace(traced, has_alternative=True)
    for section in sections:
        add_section(section)
    return replace(captured, warning=_higher_opset(captured))


def _tracer_serves(function: PreparedFunction) -> bool:
    is_old = (function.request.config.ir.opset_version or LOWEST_OPSET) < LOWEST_OPSET
    has_numbers = function.state and numbers_in(function.state)
    return is_old and not has_numbers and function.backend.form(function.signature) in (ONNX, None)


def _prefers_tracer(captured: CapturedFunction) -> bool:
    """Symbolics and a user's rules on the ONNX graph expect the nodes of the config's opset."""
    program, rules = captured.capture.program, captured.capture.plan.report
    if program is None:
        return False
    for record in rules.rules.values():
        rule, kind = record.rule, record.rule.registry.kind
        edits_onnx = kind == "graph" and rule.options["on"] == "onnx"
        ran = (
            record.status in ("fired", "idle")
            if edits_onnx
            else kind == "symbolic" and record.calls
        )
        if ran and tier_of(rule) is not Tier.BUILTIN:
            return True
    if _is_built_in_task(rules) or any(symbolic_replaced_by(each.rule) for each in rules.fired()):
        return False  # the tracer would go back to a symbolic that a rule has set aside
    has_symbolic = bool(nodes_of(program.graph_module, {opaque_call.OPERATOR}))
    return has_symbolic or (_is_above(captured) and not has_control_flow(program))


def _is_built_in_task(rules: RuleReport) -> bool:
    """Whether a task's post-processing ran, with no rule of the user's. That is never traced."""
    fired = [record.rule for record in rules.fired()]
    is_built_in = all(tier_of(rule) is Tier.BUILTIN for rule in fired)
    return is_built_in and any(rule.changes_results for rule in fired)


def _traced(function: PreparedFunction) -> CapturedFunction | None:
    function = replace(function, request=replace(function.request, traces=True))
    with contextlib.suppress(RewriteError):
        with collecting_sections() as sections:
            captured = capture(function)
        for section in sections:
            add_section(section)
        return captured
    return None


def _is_above(captured: CapturedFunction) -> bool:
    wanted = captured.function.request.config.ir.opset_version
    return bool(wanted and captured.opset and captured.opset > wanted)


def _higher_opset(captured: CapturedFunction) -> str | None:
    """Say why the file has a higher opset than the config's, if it has."""
    if not _is_above(captured):
        return None
    request, node, opset = captured.function.request, captured.capture.opset_node, captured.opset
    cause = f"for its {node.op_type}" if node else "or later"
    line = (node and line_of_onnx_node(node)) or line_of_model(request.model)
    return (
        f"The config asks for opset {request.config.ir.opset_version}, and the model needs opset "
        f"{opset} {cause}.{at(line)}\nSet onnx_config.opset_version={opset} to accept that."
    )


def refuse_higher_opset(captured: CapturedFunction) -> None:
    """Under `strict`, raise what would be a warning."""
    if captured.warning and captured.function.request.config.strict:
        raise ExportError(f"rewrite_config.strict is on. {captured.warning}")
