"""Capture a model, and try again where converting its control flow gets further."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.export import ExportedProgram

from mmrewrite.capture.control_flow.conversion import Conversion
from mmrewrite.capture.control_flow.registry import CONTROL_FLOW
from mmrewrite.capture.control_flow.runtime.session import SIZES
from mmrewrite.capture.control_flow.subgraphs import flow_onnx, flow_operators
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported
from mmrewrite.capture.control_flow.subgraphs.size_facts import needs_data
from mmrewrite.capture.locations import at, line_of_error, line_of_meta
from mmrewrite.core.activation import Lowering
from mmrewrite.core.progress import report_progress
from mmrewrite.core.sections import Section, add_section
from mmrewrite.errors import ExportError, summarize
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.torch_compat.patches import TorchPatch

if TYPE_CHECKING:
    from mmrewrite.capture.captured import Captured

Attempt = Callable[[], ExportedProgram]

STOPS = 40  # captures that may stop on the way to one that succeeds
ROUNDS = 4  # further captures for branches on sizes, each of which may lead to more


def capture_with_retries(captured: Captured, attempt: Attempt) -> ExportedProgram:
    """`attempt` captures once, raises torch's own error, and leaves the model as it was.

    After it, `captured.assumptions()` describes that attempt. Return the last attempt's program.
    """
    lowering = captured.lowering
    bindings = lowering.activation.plan.bindings.get(CONTROL_FLOW)
    if not bindings or lowering.exporter != "dynamo":
        return attempt()
    conversion = Conversion(bindings, type(captured.module).forward)
    try:
        program = _past_stops(conversion, attempt)
    except Exception as error:
        reason = str(error) if isinstance(error, Unsupported) else conversion.obstacle
        if not reason or not (isinstance(error, Unsupported) or needs_data(error)):
            raise
        line = line_of_meta(getattr(error, "meta", {}))
        raise ExportError(
            f"This control flow can't be converted: {reason.rstrip('.')}."
            f"{at(line or line_of_error(error, captured.module.model))}\n"
            "Write it within the subset in docs/control-flow.md, in the model or in a rule."
        ) from error
    program = _past_assumptions(conversion, attempt, program)
    conversion.report()
    if conversion.converted:
        _teach_exporter(lowering)
    return program


def translate_with_retries(captured: Captured, translate: Callable[[], Any]) -> Any:
    """A side that the example doesn't take may have no translation. Then do without such sides."""
    bindings = captured.lowering.activation.plan.bindings.get(CONTROL_FLOW, [])
    try:
        return translate()
    except ExportError as error:
        binding = next((b for b in bindings if b.target == SIZES and b.record.calls), None)
        if binding is None:
            raise
        reason = f"what it converted could not be translated ({summarize(error)})"
    bindings.remove(binding)
    binding.record.calls, binding.record.notes = 0, ()
    binding.record.set_aside("idle", reason)
    _report_undone(reason)
    for form in ("program", "decomposed"):
        vars(captured).pop(form, None)
    return translate()


def _report_undone(reason: str) -> None:
    add_section(Section("Control flow on sizes was undone", [f"It follows the example: {reason}."]))


def _past_stops(conversion: Conversion, attempt: Attempt) -> ExportedProgram:
    for _ in range(STOPS):
        try:
            with conversion.attempting():
                return attempt()
        except Exception as error:
            # The error may also come of fixing a size, as where torch unbinds a dynamic axis.
            if not (conversion.learn_from_error(error) or conversion.learn_from_sizes()):
                raise
        report_progress("Capturing the model, with control flow converted")
    raise Unsupported(f"the capture stopped at more than {STOPS} places")


def _past_assumptions(
    conversion: Conversion, attempt: Attempt, program: ExportedProgram
) -> ExportedProgram:
    """Where converting a branch on sizes fails, go back: the check tests what is then assumed."""
    for _ in range(ROUNDS):
        before = dict(conversion.converted)
        if not conversion.learn_from_sizes():
            break
        report_progress("Capturing the model, with control flow converted")
        try:
            program = _past_stops(conversion, attempt)
        except Exception as error:
            _report_undone(summarize(error).rstrip("."))
            conversion.converted = before
            with conversion.attempting():
                return attempt()
    return program


def _teach_exporter(lowering: Lowering) -> None:
    lowering.translations.update(flow_onnx.TRANSLATIONS)
    apply_patch(lowering.undo, TorchPatch.SUBGRAPH_PROMOTION, flow_operators.within_plan)
