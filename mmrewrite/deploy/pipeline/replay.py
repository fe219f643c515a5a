"""Repeat recorded calls in PyTorch, each alone and from the state before the scenario."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmrewrite.capture.inputs import Inputs, replace_tensors
from mmrewrite.capture.locations import at, line_of_error
from mmrewrite.capture.model_state import ModelState, restoring
from mmrewrite.capture.signature import to_file
from mmrewrite.capture.structure import tensors_in
from mmrewrite.comparison import compare_roughly, identical, tolerance_for
from mmrewrite.core.quoting import quote
from mmrewrite.deploy.pipeline.axes import Tensors
from mmrewrite.deploy.pipeline.effects import Effects, Unstorable
from mmrewrite.deploy.pipeline.function import (
    Expected,
    PartFunction,
    how_they_differ,
)
from mmrewrite.deploy.pipeline.parts import Site
from mmrewrite.deploy.pipeline.recording import AS_BEFORE_THE_SCENARIO
from mmrewrite.deploy.pipeline.sampling import Call, copy_of, named_arguments
from mmrewrite.errors import ExportError, MismatchError
from mmrewrite.runtime.variants import named_values

FURTHER_IN = "Name in parts= the modules that it calls, and this code stays in Python."


def expected_of(model: PartFunction, site: Site, calls: Sequence[Inputs]) -> Expected:
    """What any of the calls changed counts as changed by all."""
    seen = [effects_of(model, site, call) for call in calls]
    changed = {path for effects in seen for path in effects.changed}
    usual, *others = (
        effects if effects.changed == changed else effects_of(model, site, call, changed)
        for effects, call in zip(seen, calls, strict=True)
    )
    for effects in others:
        if effects != usual:
            raise Unstorable(how_they_differ(usual, effects))
    if not usual.sources:
        raise Unstorable("it returns no tensor, and changes none of its arguments")
    return Expected(usual, changed)


def effects_of(
    model: PartFunction, site: Site, call: Inputs, changed: Collection[str] = ()
) -> Effects:
    """Return what a call does. The paths `changed` count as changed in any case."""
    copy = copy_of(call)
    try:
        with leaving_no_mark(model):
            _, arguments, effects = model.observe(copy, changed)
    except Unstorable:
        raise
    except Exception as error:
        raise ExportError(
            f"The part {site.path} fails when a recorded call is repeated alone: {quote(error)}"
            f"{at(line_of_error(error) or site.line)}\nIt needs something that the scenario sets "
            f"up outside its arguments. {FURTHER_IN}"
        ) from error
    before = named_values(named_arguments(model.forward, call))
    for path, value in arguments.values.items():  # a write through `.data` shows only in values
        is_unwritten = torch.is_tensor(value) and f"{path}[]" not in effects.changed
        if is_unwritten and not identical(value.to_dense(), before[path].to_dense()):
            return effects_of(model, site, call, {*changed, f"{path}[]"})
    return effects


def require_same_results(
    model: PartFunction, site: Site, calls: Sequence[Call], inputs: Sequence[Inputs]
) -> None:
    """A scenario's result may be too coarse to show that a part was otherwise while it ran."""
    for call, given in zip(calls, inputs, strict=True):
        with leaving_no_mark(model) as state:
            alone = tensors_in(model.observe(copy_of(given))[0])
            if state.reassigned() or state.written():
                return  # whether that is state, the part's own check finds out
        for want, got in zip(call.outputs, alone, strict=False):
            want, got = to_file(want), to_file(got)
            if problem := compare_roughly(want, got, tolerance_for(want.dtype)).problem:
                raise MismatchError(
                    f"The part {site.path} alone gives another result than in the scenario: "
                    f"its output {problem}.{at(site.line)}\n{AS_BEFORE_THE_SCENARIO}",
                    stage="capture",
                )


def attempt(model: PartFunction, example: Inputs, tensors: Tensors) -> Tensors | None:
    """Return the outputs on other tensors, or None if the model rejects them."""
    call = replace_tensors(example, [tensor.clone() for tensor in tensors])
    strict = sdpa_kernel(SDPBackend.MATH)  # the others take more keys than there are values
    with contextlib.suppress(Exception), leaving_no_mark(model), strict:
        return list(model(*call.args, **call.kwargs).values()) or None
    return None


@contextlib.contextmanager
def leaving_no_mark(model: PartFunction) -> Iterator[ModelState]:
    with restoring(model) as state, torch.no_grad():
        yield state
