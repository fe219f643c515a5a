"""Keep torch's own warnings, logs and graph dumps out of the user's way during an export."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator

import torch

from mmrewrite.core.threads import shared

_LIBRARIES = ("torch", "onnx", "onnxscript", "onnx_ir")


def _only_critical(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.CRITICAL


@shared
@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """What matters in them reaches the user as an error. `TORCH_LOGS` brings them back."""
    if os.environ.get("TORCH_LOGS"):
        yield
        return
    names = [n for n in list(logging.root.manager.loggerDict) if n.partition(".")[0] in _LIBRARIES]
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        for logger in map(logging.getLogger, names):
            logger.addFilter(_only_critical)
            undo.callback(logger.removeFilter, _only_critical)
        warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|copyreg|contextlib)\b")
        warnings.filterwarnings("ignore", "_check_is_size")  # in code that torch generates
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield
