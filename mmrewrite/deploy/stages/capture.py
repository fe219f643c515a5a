"""Stage 2: apply the backend's rules, and capture a function in the form that the backend takes."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

import torch

from mmrewrite.backends.base import Backend
from mmrewrite.capture.flat_model import ModelCall
from mmrewrite.capture.forms import FORMS, ONNX, RAW_PROGRAM, TORCHSCRIPT, capture_as
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.state.layout import Unforeseen
from mmrewrite.core.activation import Activation, Kernels, Lowering
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.rule import Definition
from mmrewrite.deploy.records import CapturedFunction, PreparedFunction
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.onnx.exporter import DEFAULT_OPSET, LOWEST_OPSET
from mmrewrite.rewriters.context import RewriterContext, current_activation

# By IR: the form that a backend which declares none must get, and those that it gets if possible.
_UNDECLARED = {
    "onnx": (ONNX, [RAW_PROGRAM]),
    "program": (RAW_PROGRAM, [ONNX]),
    "torchscript": (None, [RAW_PROGRAM, ONNX, TORCHSCRIPT]),
}
_UNFORESEEN = (
    "On some inputs, {} takes a structure or a type that no call has shown, and the file has no "
    "place for that.{}\nGive such an input in check_inputs, or keep the state in tensors."
)


class FurtherState(ExportError):
    """The capture found that the model changes or reads `names`, which it wasn't given as state."""

    def __init__(self, message: str, names: frozenset[str] = frozenset()):
        super().__init__(message)
        self.names = names


def capture(
    function: PreparedFunction,
    form: str | None = None,
    without: Collection[Definition] = (),
    within: Callable[[], AbstractContextManager[None]] = nullcontext,
    context: RewriterContext | None = None,
) -> CapturedFunction:
    """Capture `function`, and leave the model as it was.

    To look for a fault, the check asks for another `form` than the backend's, or `without` rules.
    `within` makes a block that is entered once the rules are on. A caller that gives the request's
    `context` can read its report after an error too.
    """
    start, request, state = time.perf_counter(), function.request, function.reference.state
    options, ir = request.config.ir, BACKENDS[function.backend.name].ir
    wanted = form or _declared_form(function)
    wanted, extras = (wanted, []) if wanted else _UNDECLARED.get(ir, _UNDECLARED["program"])
    tensors = tuple(
        to_file(tensor).clone(memory_format=torch.contiguous_format)
        for tensor in function.capture_tensors
    )
    state.restore()  # the functions of a cut model share its attributes
    try:
        with context or request.context(without), within():
            activation = current_activation()
            assert activation is not None
            with _lowering(activation, function, "onnx" in (ir, wanted)) as lowering:
                call = ModelCall(
                    lowering,
                    request.example,
                    function.signature,
                    tensors,
                    options.output_names,
                    options.optimize,
                    function.state.layout if function.state else None,
                )
                result = capture_as(call, wanted, extras)
    except Unforeseen as error:
        state.restore()
        assert function.state is not None
        raise FurtherState(function.state.refusal(error.names, _UNFORESEEN), error.names) from None
    finally:
        state.restore()
    if form is None:
        _require_outputs_of_task(function, len(result.captured.signature.given_outputs))
    return CapturedFunction(function, result, time.perf_counter() - start)


def _lowering(activation: Activation, function: PreparedFunction, is_onnx: bool) -> Lowering:
    wanted = function.request.config.ir.opset_version or DEFAULT_OPSET
    if not is_onnx:
        backend = function.backend
        has_all = type(backend).has_kernel is Backend.has_kernel
        kernels = Kernels(backend.has_kernel, backend.has_float64, backend.folds_weights)
        return Lowering(activation, "program", kernels=None if has_all else kernels)
    if function.request.traces:
        return Lowering(activation, "torchscript", wanted)
    if wanted < LOWEST_OPSET and not function.backend.keeps_onnx:
        wanted = DEFAULT_OPSET
    return Lowering(activation, "dynamo", max(wanted, LOWEST_OPSET), wanted_opset=wanted)


def _declared_form(function: PreparedFunction) -> str | None:
    form = function.backend.form(function.signature)
    if form not in (None, *FORMS):
        raise ConfigError(
            f"The {function.backend.name} backend asks for the form {form!r}. Have its form() "
            f"return {' or '.join(map(repr, FORMS))}."
        )
    return form


def _require_outputs_of_task(function: PreparedFunction, count: int) -> None:
    """A task's output names promise its results, which a head's raw outputs are not."""
    task, names = function.request.config.task, function.request.config.ir.output_names
    if task and names and len(names) != count:
        raise ConfigError(
            f"The model has {count} outputs, and output_names lists {len(names)} for the task "
            f"{task}: {', '.join(names)}. Those names would go to other tensors, such as a "
            "head's raw logits. Add the task's post-processing, in the model or as a rule "
            "with changes_results=True; or give one name for each output; or set "
            "codebase_config.raw_outputs=True, which drops the names."
        )
