"""Turn a private name that this release of torch or onnxscript lacks into a clear error."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType

from mmrewrite.errors import ExportError, summarize

_INTERNALS = ("mmrewrite.torch_compat.", "mmrewrite.onnx.", "mmrewrite.capture.")
_LIBRARIES = ("torch", "onnxscript")


class MissingName(ExportError):
    """A library lacks a name that mmrewrite relies on. The model is not at fault."""


def missing_name(name: str, library: str, feature: str) -> ExportError:
    """Return the error for a `name` that the installed `library` lacks, and `feature` needs."""
    version = getattr(sys.modules.get(library), "__version__", "unknown")
    return MissingName(
        f"This version of {library} ({version}) lacks a name that mmrewrite relies on: {name}. "
        f'It is needed for this: "{feature}" '
        "Upgrade mmrewrite, or install a version that docs/torch.md lists as supported."
    )


@contextlib.contextmanager
def explaining_moved_names() -> Iterator[None]:
    """Raise `missing_name` in place of our own code's failure to find a name in a library.

    The feature that it names is the first line of the docstring of the module that failed.
    """
    try:
        yield
    except Exception as raised:
        error: BaseException | None = raised
        while error is not None:
            if explained := _explanation(error):
                raise explained from raised
            error = error.__cause__
        raise


def _explanation(error: BaseException) -> ExportError | None:
    library = _owner_of_missing_name(error).partition(".")[0]
    scopes = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    if scopes and isinstance(error, AttributeError) and scopes[-1].get("__name__") == library:
        scopes.pop()  # the library's own lazy __getattr__
    if library not in _LIBRARIES or not scopes:
        return None
    if not scopes[-1].get("__name__", "").startswith(_INTERNALS):
        return None
    feature = (scopes[-1].get("__doc__") or "").partition("\n")[0]
    return missing_name(summarize(error, 200), library, feature)


def _owner_of_missing_name(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return error.name or ""
    if not isinstance(error, AttributeError):
        return ""
    if isinstance(error.obj, ModuleType):
        return error.obj.__name__
    return (error.obj if isinstance(error.obj, type) else type(error.obj)).__module__
