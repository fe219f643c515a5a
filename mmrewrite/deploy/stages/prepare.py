"""Stage 1: run the model on the example, so that bad input is found before any slow work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from mmrewrite.backends.base import get_backend
from mmrewrite.capture.binding import bind_check_inputs
from mmrewrite.capture.signature import describe_inputs, describe_outputs, from_file
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.lazy_initialization import run_initialized
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.core.activation import plan_for
from mmrewrite.core.progress import report_progress
from mmrewrite.core.registry import result_preserving_rules
from mmrewrite.deploy.precision import apply_precision
from mmrewrite.deploy.ranges import apply_ranges, apply_value_ranges
from mmrewrite.deploy.records import PreparedFunction, Request
from mmrewrite.deploy.state import require_supported, split_axes, with_state, without_state
from mmrewrite.errors import ExportError
from mmrewrite.graph.frozen import report_frozen_globals
from mmrewrite.runtime.binding import check_shapes
from mmrewrite.runtime.manifest import Part
from mmrewrite.runtime.signature import Signature, Sizes
from mmrewrite.runtime.structure import rebuild


def prepare(request: Request, staging: Path) -> list[PreparedFunction]:
    """Quantize and cut the model as the config says, and prepare each function that results."""
    report_frozen_globals(request.model)
    if request.config.ir.stateful:
        require_supported(request)
    folder = None if request.is_piece or request.config.partition else staging
    model, tolerance = apply_precision(request, folder)
    requests = [replace(request, model=model, tolerance=tolerance)]
    if request.config.partition:
        from mmrewrite.deploy.partition import cut

        requests = cut(requests[0])
    functions = [prepare_function(each) for each in requests]
    for function in functions:
        function.backend.validate(function.request.config.build, list(function.signature.axes))
    return functions


def prepare_function(request: Request, stored: Part | None = None) -> PreparedFunction:
    """Run one function, and work out its signature, or take that of the `stored` deployment."""
    report_progress("Running the model on the example")
    model, example, config = request.model, request.example, request.config
    fixed, tensors = describe_inputs(model, example, names=config.ir.input_names)
    plan_for(config.raw, config.backend)  # a rule's error is not the model's
    off = result_preserving_rules()
    is_stateful = bool(stored.signature.state) if stored else config.ir.stateful
    reference = Reference(model, example, lambda: request.context(off), is_stateful)
    first = run_initialized(reference, tensors)
    if any(tensor.is_quantized for tensor in (*tensors, *first.outputs)):
        raise ExportError(
            "The model takes or returns a quantized tensor, whose scale a file has no place for. "
            "Put a QuantStub before its layers and a DeQuantStub after them, or call dequantize()."
        )
    request = _fitting_raw_outputs(request, len(first.outputs))
    axes, state_axes = split_axes(request.given_axes, is_stateful)
    if stored:
        signature, probed = without_state(stored.signature), enumerate(stored.probed_sizes, 1)
        asked = {f"sizes of the export's probe {number}": sizes for number, sizes in probed}
        check_shapes(signature, tensors)
    else:
        signature, asked = _declared(request, axes, fixed, tensors, first)
    backend = get_backend(config.backend)
    signature = apply_value_ranges(signature, tensors, config.ir.value_ranges, backend.integer_bits)
    inputs = bind_check_inputs(signature, request.check_inputs, backend.integer_bits)
    function = PreparedFunction(
        request, backend, signature, tensors, tensors, reference, first, inputs, asked
    )
    if is_stateful:
        function = with_state(function, state_axes, stored.signature if stored else None)
    grown = _grown(function.signature, function.tensors, function.reference)
    return replace(function, capture_tensors=grown)


def _fitting_raw_outputs(request: Request, count: int) -> Request:
    """Under `raw_outputs`, drop output names that are not `count` in number, and their axes."""
    config, names = request.config, request.config.ir.output_names
    if not config.raw_outputs or len(names) in (0, count):
        return request
    text = (
        f"With raw_outputs the model has {count} outputs, so output_names ({', '.join(names)}) "
        "and their dynamic_axes are not acted on."
    )
    axes = request.given_axes
    if isinstance(axes, Mapping):
        axes = {name: each for name, each in axes.items() if name not in names}
    ir = replace(config.ir, output_names=())
    config = replace(config, ir=ir, ignored=(*config.ignored, text))
    return replace(request, config=config, dynamic_axes=axes)


def _declared(
    request: Request, axes: object, fixed: Signature, tensors: Tensors, first: Outcome
) -> tuple[Signature, dict[str, Sizes]]:
    """Return the signature with its axes and PyTorch's outputs, and the sizes to probe."""
    ir = request.config.ir
    result = rebuild(first.layout, list(map(from_file, first.outputs, first.dtypes)))
    fixed = describe_outputs(fixed, result, ir.output_names)
    outputs = [spec.name for spec in fixed.outputs]
    signature, _ = describe_inputs(request.model, request.example, axes, ir.input_names, outputs)
    signature = replace(
        signature, outputs=fixed.outputs, result=fixed.result, ignored=ir.ignored_inputs
    )
    signature = replace(signature.narrowed((), request.conditions), cache=request.cache)
    return apply_ranges(signature, tensors, request.config.ranges)


def _grown(signature: Signature, example: Tensors, reference: Reference) -> Tensors:
    """Grow each dynamic axis of size 0 or 1, as far as the model accepts that."""
    sizes, tensors = signature.sizes_of(example), example
    small = [name for name, size in sizes.items() if size < 2]
    for names in ([small] if len(small) > 1 else []) + [[name] for name in small]:
        grown = {**sizes, **{name: signature.axes[name].nearest(2) for name in names}}
        if grown != sizes:
            candidate = tuple(resized(signature, example, grown))
            if isinstance(reference.attempt(candidate), Outcome):
                sizes, tensors = grown, candidate
    return tensors
