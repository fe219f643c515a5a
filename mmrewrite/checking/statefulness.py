"""Refuse a model whose results depend on its earlier calls, unless the file carries its state."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mmrewrite.capture.locations import at, line_of_model
from mmrewrite.capture.state.places import Memory
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.checking.state.lines import line_of_change
from mmrewrite.checking.state.streams import agree
from mmrewrite.comparison import identical
from mmrewrite.errors import MismatchError
from mmrewrite.rewriters.module_state import Snapshot
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.watching import dense_tensors

USE_STATEFUL = (
    "Export it with stateful=True, or --stateful, and the runner carries that state from call to "
    "call."
)
_CALL_ONCE = "Its first call draws those values at random. Call the model once before the export."
_OBSERVING = (
    "Its quantization observers are still on. Convert the model, or call "
    "model.apply(torch.ao.quantization.disable_observer) first."
)
CALLS = 12
FAR = 10_000  # calls


def check_state(
    reference: Reference, signature: Signature, calls: Sequence[Tensors], first: Outcome
) -> dict[int, int]:
    """`calls` start with the example. Returns the inputs that are written to and then returned."""
    example = calls[0]
    written = [
        i
        for i, tensor in enumerate(example)
        if not identical(tensor.to_dense(), first.inputs[i].to_dense())
    ]
    exposed = {i: first.returned_inputs[i] for i in written if i in first.returned_inputs}
    if hidden := [i for i in written if i not in exposed]:
        again = [first.inputs[i] if i in hidden else tensor for i, tensor in enumerate(example)]
        if _differs(first, reference.attempt(again)):
            line = reference.write_lines.get(example[hidden[0]])
            raise MismatchError(
                f"The model changes its input {', '.join(signature.inputs[i].name for i in hidden)}"
                " in place, so that a second call on the same tensor gives another result. A file "
                f"can't do that.{at(line)}\n"
                "Return the changed tensor too, and load() writes it back; or work on a clone.",
                stage="capture",
            )
    try:
        if first.changed_state:
            _check_memory(reference, calls, first)
    finally:
        reference.state.restore()
    return exposed


def blame_state(reference: Reference, example: Tensors) -> None:
    """For an export that fails or differs: raise the refusal of state, if the model keeps any.

    This also looks in closures, globals and classes, which an export otherwise leaves alone.
    """
    wide = Reference(reference.model, reference.example, reference.rules, is_stateful=True)
    try:
        first = wide.attempt(example, limited=False)
        if isinstance(first, Outcome) and first.changed_state:
            _check_memory(wide, [example], first)
    finally:
        wide.state.restore()


def _check_memory(reference: Reference, calls: Sequence[Tensors], first: Outcome) -> None:
    state = reference.state
    reference.run(calls[0], restore=False)
    written, reassigned = state.written(), state.reassigned()
    if not written and not reassigned:
        return
    names = [*(state.names[tensor] for tensor in written), *reassigned]
    state.restore()
    fresh = [(tensors, reference.attempt(tensors)) for tensors in calls]
    usable = [(tensors, outcome) for tensors, outcome in fresh if isinstance(outcome, Outcome)]
    depends = any(
        _differs(expected, reference.attempt(tensors, restore=False))
        for tensors, expected in (usable * CALLS)[:CALLS]
    )
    depends = depends or any(
        _reads_what_it_moves(reference, calls[0], names, first, steps) for steps in (FAR, -FAR)
    )
    is_drawn = not depends and _keeps_what_it_draws(reference, calls[0], first)
    if depends or is_drawn:
        line = next(filter(None, map(reference.write_lines.get, written)), None)
        state.restore()
        places = map(Memory(reference.model).place_of, names)
        line = line or line_of_change(reference, calls, list(places))
        line = line or line_of_model(reference.model)  # a scripted model runs no Python line
        observes = all("activation_post_process" in n or "fake_quant" in n for n in names)
        advice = _CALL_ONCE if is_drawn else _OBSERVING if observes else USE_STATEFUL
        raise MismatchError(
            f"The model keeps state between calls in {', '.join(names[:6])}, so a file would be "
            f"right on the first call only.{at(line)}\n{advice}",
            stage="capture",
        )


def _reads_what_it_moves(
    reference: Reference, tensors: Tensors, names: Sequence[str], first: Outcome, steps: int
) -> bool:
    """A slow average or a counter takes many calls to show, so put it where `steps` calls would.

    The step is the second call's: what the first one clamps or normalises stays where it is.
    Going back shows an average that has saturated the result. A count is never taken back.
    """
    state = reference.state

    def after_a_call() -> dict[str, torch.Tensor]:
        reference.run(tensors, restore=False)
        held = Snapshot(reference.model, state.everything).tensors()
        return {
            name: tensor
            for tensor in dense_tensors(list(held))
            if f"{(name := held[tensor])}.".startswith(tuple(f"{each}." for each in names))
            if tensor.is_floating_point() or (steps > 0 and tensor.dtype is not torch.bool)
        }

    state.restore()
    settled = {name: tensor.detach().clone() for name, tensor in after_a_call().items()}
    moving = [
        (tensor, tensor.detach() - settled[name])
        for name, tensor in (after_a_call() if settled else {}).items()
        if name in settled and _has_moved(tensor, settled[name])
    ]
    for tensor, step in moving:
        tensor.data = tensor.detach() + step * steps
    return bool(moving) and _differs(first, reference.attempt(tensors))


def _has_moved(now: torch.Tensor, before: torch.Tensor) -> bool:
    """By more than rounding, by which a weight that is normalised again and again moves."""
    if (now.shape, now.dtype) != (before.shape, before.dtype):
        return False
    rounding = 4 * torch.finfo(now.dtype).eps if now.is_floating_point() else 0
    return not torch.allclose(now, before, rtol=rounding, atol=0, equal_nan=True)


def _keeps_what_it_draws(reference: Reference, tensors: Tensors, first: Outcome) -> bool:
    """The calls above share a seed, so they miss a layer or mask that the first one makes."""
    if not first.drew_numbers:
        return False
    reference.state.restore()
    fresh = reference.run(tensors, seed=1)
    reference.run(tensors, restore=False)
    return _differs(fresh, reference.run(tensors, seed=1))


def _differs(expected: Outcome, actual: Outcome | str) -> bool:
    return isinstance(actual, str) or not agree(expected.outputs, actual.outputs)
