"""One run of `torch.export` on a model."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from mmrewrite.capture.control_flow.conversion import Conversion
from mmrewrite.capture.flat_model import FlatModel, ModelCall
from mmrewrite.capture.python.catching import HandlersAsBranches
from mmrewrite.capture.python.handlers import Handlers
from mmrewrite.capture.python.model_code import without_garbage_collection
from mmrewrite.capture.python.python_watch import watching_export
from mmrewrite.capture.python.shadowing import IS_DRIVEN, NeedsShadow
from mmrewrite.capture.sizes.assumptions import Assumption, SizeSymbols
from mmrewrite.capture.weights import without_empty_weights, write_to_copies
from mmrewrite.core.sections import Section, collecting_sections
from mmrewrite.rewriters.interception import redirect
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.rewriters.sites import site_of
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.export_program import export_program


@dataclass(frozen=True, eq=False)
class Attempt:
    """How to run it. `purpose` and `change`, since the attempt that failed, are for the log."""

    purpose: str
    tensors: Sequence[torch.Tensor]
    conversion: Conversion | None = None  # of control flow
    handlers: HandlersAsBranches | None = None
    shadows: tuple[NeedsShadow, ...] = ()
    change: str = ""
    breaks: int = 0  # graph breaks on the way to this attempt


@dataclass(frozen=True, eq=False)
class Exported:
    """What an attempt gave. `sections` are what the rules had to report meanwhile."""

    attempt: Attempt
    program: ExportedProgram
    signature: Signature
    symbols: SizeSymbols
    assumptions: Sequence[Assumption]
    sections: Sequence[Section]


def run_attempt(call: ModelCall, attempt: Attempt, watcher: Handlers) -> Exported:
    """Raise torch's own error, or `NeedsShadow`, if it fails. The model is left as it was."""
    observed: list[Any] = []
    module = FlatModel(call, lambda *facts: observed.append(facts))
    specs = call.signature.inputs
    dynamic = [[i for i, n in enumerate(spec.shape) if isinstance(n, str)] for spec in specs]
    with contextlib.ExitStack() as undo, collecting_sections() as sections:
        undo.callback(Snapshot(module).restore)
        undo.enter_context(without_empty_weights(module))
        undo.callback(IS_DRIVEN.reset, IS_DRIVEN.set(True))
        for shadow in attempt.shadows:
            shadow.apply(undo)
        for origin, function in attempt.handlers.functions.items() if attempt.handlers else ():
            redirect(undo, site_of(origin), lambda _, new=function: new)  # type: ignore[misc]
        with (
            attempt.conversion.attempting() if attempt.conversion else contextlib.nullcontext(),
            torch.no_grad(),
            without_garbage_collection(),  # a finalizer that calls torch would be traced
            contextlib.redirect_stderr(io.StringIO()),  # on failure, torch dumps the graph
            watching_export(watcher),
        ):
            for_onnx = call.lowering.exporter == "dynamo"
            program = export_program(module, attempt.tensors, dynamic, for_onnx)
    write_to_copies(program)
    signature, sizes = observed[-1]
    symbols = SizeSymbols(sizes, signature.axes)
    return Exported(attempt, program, signature, symbols, list(symbols.assumptions()), sections)
