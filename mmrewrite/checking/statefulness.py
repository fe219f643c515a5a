"""A file has no memory. Refuse a model whose results depend on its earlier calls."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Sequence

import torch

from mmrewrite.capture.locations import Line, at
from mmrewrite.checking.reference import Outcome, Reference, Tensors
from mmrewrite.comparison import compare_roughly, identical
from mmrewrite.errors import MismatchError
from mmrewrite.runtime.signature import Signature

CALLS = 12
TOLERANCE = 1e-5  # PyTorch is compared with itself here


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


def _check_memory(reference: Reference, calls: Sequence[Tensors], first: Outcome) -> None:
    state = reference.state
    reference.run(calls[0], restore=False)
    written, reassigned = state.written(), state.reassigned()
    if not written and not reassigned:
        return
    moved = {tensor for tensor, before in written.items() if tensor.shape == before.shape}
    state.restore()
    fresh = [(tensors, reference.attempt(tensors)) for tensors in calls]
    usable = [(tensors, outcome) for tensors, outcome in fresh if isinstance(outcome, Outcome)]
    depends = any(
        _differs(expected, reference.attempt(tensors, restore=False))
        for tensors, expected in (usable * CALLS)[:CALLS]
    )
    if not depends:
        state.restore()
        depends = _reads_what_it_writes(reference, calls[0], moved, first)
    if depends:
        names = [*(state.names[tensor] for tensor in written), *reassigned]
        line = next(filter(None, map(reference.write_lines.get, written)), None)
        line = line or _assignment(reference.model, reassigned)
        raise MismatchError(
            f"The model keeps state between calls in {', '.join(names[:6])}, so a file would be "
            f"right on the first call only.{at(line)}\n"
            "Pass the state in as an argument and return its new value, in the model or in a "
            "wrapper around it.",
            stage="capture",
        )


def _reads_what_it_writes(
    reference: Reference, tensors: Tensors, moved: set[torch.Tensor], first: Outcome
) -> bool:
    """A slow average or a counter takes many calls to show, so put it where they would."""
    buffers = moved - reference.state.parameters.keys()
    if not buffers:
        return False
    reference.run(tensors, restore=False)
    with torch.no_grad():
        for tensor, before in reference.state.written().items():
            if tensor in buffers and tensor.dtype is not torch.bool:
                tensor.add_((tensor - before) * 10_000)
    return _differs(first, reference.attempt(tensors))


def _assignment(model: torch.nn.Module, names: Sequence[str]) -> Line | None:
    """Find where `forward`, or else another method, changes one of these attributes."""
    modules = dict(model.named_modules())
    for name in names:
        path = max((p for p in modules if name.startswith(f"{p}.") or not p), key=len)
        attribute = name.removeprefix(path).lstrip(".").split(".")[0]
        pattern = re.compile(rf"self\.{re.escape(attribute)}\b[\w.\[\]]*(\(|\s*[-+*/]?=[^=])")
        kind = type(modules[path])
        others = [item for key, item in vars(kind).items() if key != "__init__" and callable(item)]
        for method in (kind.forward, *others):
            with contextlib.suppress(OSError, TypeError):
                lines, start = inspect.getsourcelines(method)
                for offset, text in enumerate(lines):
                    if pattern.search(text):
                        return Line(inspect.getfile(inspect.unwrap(method)), start + offset, path)
    return None


def _differs(expected: Outcome, actual: Outcome | str) -> bool:
    if isinstance(actual, str) or len(expected.outputs) != len(actual.outputs):
        return True
    pairs = zip(expected.outputs, actual.outputs, strict=True)
    return any(compare_roughly(want, got, TOLERANCE).problem for want, got in pairs)
