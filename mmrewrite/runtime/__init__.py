"""Run a deployment with NumPy and the backend's own package, where PyTorch is not installed."""

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use
from mmrewrite.runtime.runner import Runner, load

if TYPE_CHECKING:
    from mmrewrite.runtime.tasks.loading import load_task

__all__ = ["Runner", "load", "load_task"]

import_on_use(globals())
