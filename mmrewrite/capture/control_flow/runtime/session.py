"""The capture in which converted functions are running."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

from mmrewrite.capture.control_flow.runtime.read_only import ReadOnly
from mmrewrite.capture.control_flow.subgraphs.regions import Recording, Unsupported

DATA, SIZES = "data", "sizes"


class Unjoinable(Unsupported):
    """A value has no form that suits both paths.

    It `is_held` by a variable or a container, or it `reaches_caller` when its function returns.
    """

    is_held = reaches_caller = False


@dataclass
class Session:
    """`kinds` are what may be converted: `DATA`, `SIZES` or both.

    `note(kind, text)` reports what became of the model's line that is running. `give_up(error)`
    reports that a branch or loop on sizes is left as the example takes it. `splitting` has the file
    names of the rewritten functions whose statements may leave a `Variant`, and for each, whether
    its caller can take one. `awaited` is the function that such a caller is about to call.
    """

    recording: Recording
    kinds: frozenset[str]
    note: Callable[[str, str], None]
    give_up: Callable[[Exception], None]
    read_only: ReadOnly
    splitting: dict[str, bool] = field(default_factory=dict)
    awaited: object = None


SESSION: ContextVar[Session | None] = ContextVar("mmrewrite_control_flow", default=None)


def session() -> Session:
    """Return the session of the capture under way."""
    current = SESSION.get()
    assert current is not None, "a symbolic value exists only while a model is captured"
    return current
