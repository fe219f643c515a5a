"""What `stateful=True` adds to a function: the state's inputs, its initial values, a report."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.forms import TORCHSCRIPT
from mmrewrite.capture.signature import to_array, to_file
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.sizes import describe
from mmrewrite.checking.state.bounds import bounds_of
from mmrewrite.checking.state.discovery import ModelWithState, discover
from mmrewrite.checking.state.streams import agree
from mmrewrite.config.calibration import QUANTIZED
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.sections import Section
from mmrewrite.deploy.ranges import inputs_named
from mmrewrite.deploy.records import PreparedFunction, Request
from mmrewrite.errors import ConfigError, ExportError, MismatchError, did_you_mean
from mmrewrite.quantization.calibration import quantizers_in
from mmrewrite.runtime.axes import read_axes
from mmrewrite.runtime.binding import check_shapes
from mmrewrite.runtime.manifest import Part
from mmrewrite.runtime.opening import initial_state
from mmrewrite.runtime.signature import Signature, TensorSpec

_TRACED_NUMBERS = (
    "The model keeps a Python number in {}, which TorchScript's tracer would fix at one value.{}\n"
    "Export to ONNX or to a program, or keep the number in a tensor."
)


def split_axes(axes: Any, is_stateful: bool) -> tuple[Any, dict[str, Any]]:
    """Return `dynamic_axes` without the entries for the state, and those for its inputs."""
    if not is_stateful or not isinstance(axes, Mapping):
        return axes, {}
    own = {k: v for k, v in axes.items() if not str(k).startswith(("state.", "next_state."))}
    return own, {key: item for key, item in axes.items() if str(key).startswith("state.")}


def require_supported(request: Request) -> None:
    """Refuse the options that can't go with state."""
    config = request.config
    if config.partition or request.is_piece:
        raise ConfigError(
            "stateful is for one model in one file, not for a cut model, a task or a pipeline. "
            "Export the model that keeps the state on its own."
        )
    if config.build.precision in QUANTIZED and not any(
        quantizer.calibrated for quantizer in quantizers_in(request.model)
    ):
        raise ConfigError(
            f"A stateful model can't be calibrated for {config.build.precision}, which compares "
            "single calls. Use fp16, or quantize() its stateless submodules, put them in their "
            "places and export that."
        )


def without_state(signature: Signature) -> Signature:
    """Return the signature as a caller sees it."""
    inputs = signature.given_inputs
    axes = {n: axis for n, axis in signature.axes.items() if any(n in s.shape for s in inputs)}
    conditions = [
        c for c in signature.conditions if not any(n in c for n in signature.axes.keys() - axes)
    ]
    return replace(
        signature,
        inputs=inputs,
        outputs=signature.given_outputs,
        axes=axes,
        conditions=tuple(conditions),
        state=(),
    )


def with_state(
    function: PreparedFunction, declared: Mapping[str, Any], stored: Signature | None
) -> PreparedFunction:
    """Find the state of a function that was prepared without it, and make that part of its calls.

    `declared` has the user's `dynamic_axes` for the state. `stored` is an earlier export's.
    """
    given, bits = function.signature, function.backend.integer_bits
    has_if = BACKENDS[function.backend.name].ir == "onnx"
    find = functools.partial(
        discover, function.reference, given, function.tensors, function.check_inputs, bits, has_if
    )
    state = find(function.request.known_state)
    if stored and (
        missing := {*stored.state} - {s.name.removeprefix("state.") for s in state.specs}
    ):
        state = find(missing)
    tensors = (*function.tensors, *state.example)
    if stored:
        _require_same_inputs(stored, state, tensors)
    reference = state.reference(tensors)
    first = reference.first_run(tensors)
    signature = stored or _add_state(given, state, tensors, declared)
    _require_no_traced_numbers(function, signature, state)
    sizes = signature.sizes_of(tensors)
    if not signature.allows(sizes):
        raise ConfigError(
            f"A few calls on the example lead to {describe(sizes)}, which is outside the ranges in "
            "dynamic_axes. Give a smaller example, or widen them."
        )
    return replace(
        function,
        signature=signature,
        tensors=tensors,
        reference=reference,
        first=first,
        check_inputs={},  # each has a stream
        asked_sizes={name: {**sizes, **asked} for name, asked in function.asked_sizes.items()},
        state=state,
    )


def _require_no_traced_numbers(
    function: PreparedFunction, signature: Signature, state: ModelWithState
) -> None:
    if (numbers := numbers_in(state)) and function.backend.form(signature) == TORCHSCRIPT:
        raise ExportError(state.refusal(numbers, _TRACED_NUMBERS))


def numbers_in(state: ModelWithState) -> list[str]:
    """Name the Python numbers in a state, which TorchScript's tracer can't carry."""
    layout = state.layout
    return [s.name for n, s in enumerate(layout.slots) if s.kind and n != layout.selector]


def _require_same_inputs(stored: Signature, state: ModelWithState, tensors: Tensors) -> None:
    ours, theirs = ([spec.name for spec in specs] for specs in (state.specs, stored.state_inputs))
    if ours != theirs:
        raise MismatchError(
            f"The deployment carries {', '.join(theirs)}, and this model needs "
            f"{', '.join(ours) or 'no state'}. Check it with the export's model and example, "
            "before that model has made any further call."
        )
    check_shapes(stored, tensors)


def _add_state(
    signature: Signature, state: ModelWithState, tensors: Tensors, declared: Mapping[str, Any]
) -> Signature:
    """Append the state's inputs and outputs. `declared` may name and bound its dynamic axes."""
    names = [spec.name.removeprefix("state.") for spec in state.specs]
    following = [
        TensorSpec(f"next_state.{name}", spec.dtype_name, _varying(spec, state))
        for name, spec in zip(names, state.specs, strict=True)
    ]
    signature = replace(
        signature,
        inputs=(*signature.inputs, *state.specs),
        outputs=(*signature.outputs, *following),
        axes={**signature.axes, **state.axes},
        state=tuple(names),
    )
    taken = [spec.name for spec in (*signature.inputs, *signature.outputs)]
    if clash := next((name for name in taken if taken.count(name) > 1), None):
        raise ConfigError(f"{clash} is the name of a piece of state. Rename that input or output.")
    signature = signature.narrowed(list(bounds_of(state, signature, tensors)))
    for key, axes in declared.items():
        known = [spec.name for spec in state.specs]
        if not inputs_named(key, known):
            hint = did_you_mean(key, known) or f" The state is {', '.join(known) or 'empty'}."
            raise ConfigError(f"dynamic_axes names {key!r}, which is not an input.{hint}")
        for name in inputs_named(key, known):
            signature = _declaring(signature, name, axes)
    return signature


def _varying(spec: TensorSpec, state: ModelWithState) -> tuple[int | str | None, ...]:
    return tuple(None if size in state.axes else size for size in spec.shape)


def _declaring(signature: Signature, name: str, axes: Any) -> Signature:
    """Give the axes of one input of the state the user's names and bounds."""
    spec = next(spec for spec in signature.inputs if spec.name == name)
    given = without_state(signature).axes
    for dim, axis in read_axes(axes, spec.shape, name).items():  # type: ignore[arg-type]
        old = spec.shape[dim]
        if old != axis.name and (not isinstance(old, str) or old in given or axis.name in given):
            raise ConfigError(
                f"dynamic_axes calls axis {dim} of {name} {axis.name!r}, but its size is {old}. "
                "The state's axes are found without it; declare only the bounds of one that grows."
            )
        if old != axis.name and axis.name in signature.axes:
            raise ConfigError(f"The axis {axis.name!r} of {name} differs from another. Rename one.")
        ours = signature.axes[str(old)]
        merged = axis.narrowed(ours)
        if old not in given and merged.smallest > ours.smallest:
            raise ConfigError(
                f"Axis {dim} of {name} may be as small as {ours.smallest}, which {axis} leaves "
                "out. Declare only its max."
            )
        signature = replace(
            signature,
            inputs=tuple(
                replace(each, shape=tuple(axis.name if n == old else n for n in each.shape))
                for each in signature.inputs
            ),
            axes={
                axis.name if n == old else n: merged if n == old else a
                for n, a in signature.axes.items()
            },
        )
    return signature


def initial_state_file(function: PreparedFunction) -> str | None:
    """Return the name of the file that holds a function's initial state, if it has one."""
    return f"{function.name}.state.npz" if function.signature.state else None


def save_initial_state(function: PreparedFunction, folder: Path) -> None:
    """Write an array for each input of the state, under that input's name."""
    if function.state and (name := initial_state_file(function)):
        pairs = zip(function.state.specs, function.state.initial, strict=True)
        arrays: dict[str, Any] = {spec.name: to_array(tensor) for spec, tensor in pairs}
        np.savez_compressed(folder / name, **arrays)


def require_same_state(function: PreparedFunction, folder: Path, part: Part) -> None:
    """Raise `MismatchError` unless a stored deployment starts from the state that the model has."""
    assert function.state is not None
    stored = zip(part.signature.state, initial_state(folder, part), strict=True)
    for (name, array), tensor in zip(stored, function.state.initial, strict=True):
        if not agree([to_file(tensor).cpu()], [torch.from_numpy(array)]):
            raise MismatchError(
                f"The deployment starts with another value of {name} than the model has now. "
                "Check it with a model that has made no call since the export, or export again."
            )


def state_section(signature: Signature, state: ModelWithState) -> Section:
    """Describe the state for the report."""
    layout, held = state.layout, sorted(state.streams.held)
    text = ["The model keeps no state between calls."] if not layout.slots else []
    if len(layout.phases) > 1:
        text.append(
            f"The state takes {len(layout.phases)} structures, and the file holds the model once "
            f"for each. {signature.inputs[-1].name} selects among them."
        )
    if held:
        text.append(f"Until a stream is reset, {' and '.join(held)} can't change in size.")
    if layout.scratch:
        names = ", ".join(place.name for place in layout.scratch)
        text.append(f"The model writes these and never reads them, so they are left out: {names}")
    rows = [
        {
            "input": spec.name,
            "holds": f"a Python {slot.kind.__name__}"
            if slot.kind
            else f"a {spec.dtype_name} tensor",
            "shape": str(list(spec.shape)),
            "initial shape": str(list(tensor.shape)),
        }
        for spec, slot, tensor in zip(
            signature.state_inputs, layout.slots, state.initial, strict=True
        )
    ]
    return Section("State", text, rows)
