"""Run a model's `predict` up to the step that takes the batch apart, or that goes on in NumPy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mmrewrite import ExportError


class _Reached(BaseException):
    """Carries a step's argument out of `predict`, past any `except Exception` on the way."""


def argument_of(owner: Any, step: str, predict: Callable[[], object]) -> Any:
    """Run `predict` until it calls `owner.step`, and return that call's first argument."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Reached(*args, *kwargs.values())

    try:
        with overridden(owner, step, stop):
            predict()
    except _Reached as reached:
        return reached.args[0]
    raise no_outputs(f"`predict` never calls {type(owner).__name__}.{step}, where the file ends")


def no_outputs(reason: str) -> ExportError:
    """Make the error for a model that doesn't fit the config's task."""
    return ExportError(
        f"The model can't give the outputs of codebase_config.task: {reason}. Write a rule for "
        "its `forward` with changes_results=True, or set codebase_config.raw_outputs=True."
    )


@contextlib.contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another method, submodule or plain attribute, for a block."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def is_captured() -> bool:
    """Whether a file is being recorded. If not, `predict` can run to its end, as the reference."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())
