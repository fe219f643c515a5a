"""Explain a private name that a new release of torch or onnxscript no longer has."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from types import ModuleType

from mmrewrite.errors import ExportError, summarize

_INTERNALS = ("mmrewrite.torch_compat.", "mmrewrite.onnx.", "mmrewrite.capture.")
_LIBRARIES = ("torch", "onnxscript")


@contextlib.contextmanager
def explaining_moved_names() -> Iterator[None]:
    """Name the feature that is lost: the first line of the docstring of the file that failed."""
    try:
        yield
    except Exception as raised:
        error: BaseException | None = raised
        while error is not None:
            if message := _explanation(error):
                raise ExportError(message) from raised
            error = error.__cause__
        raise


def _explanation(error: BaseException) -> str | None:
    library = _owner_of_missing_name(error).partition(".")[0]
    scopes = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    if scopes and isinstance(error, AttributeError) and scopes[-1].get("__name__") == library:
        scopes.pop()  # the library's own lazy __getattr__
    if library not in _LIBRARIES or not scopes:
        return None
    if not scopes[-1].get("__name__", "").startswith(_INTERNALS):
        return None
    feature = (scopes[-1].get("__doc__") or "").partition("\n")[0]
    return (
        f"This version of {library} lacks a private name ({summarize(error, 200)}) that "
        f'{scopes[-1]["__name__"]} needs for this feature: "{feature}" '
        "Upgrade mmrewrite, or install a version that it declares."
    )


def _owner_of_missing_name(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return error.name or ""
    if not isinstance(error, AttributeError):
        return ""
    if isinstance(error.obj, ModuleType):
        return error.obj.__name__
    return (error.obj if isinstance(error.obj, type) else type(error.obj)).__module__
