"""What a plugin needs in order to add a backend or a model source. Rules need only `mmrewrite`."""

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use

if TYPE_CHECKING:
    from mmrewrite.backends.base import (
        Artifact,
        Backend,
        BuildOptions,
        NotRunnable,
        Session,
        register_backend,
    )
    from mmrewrite.capture.captured import Captured
    from mmrewrite.core.conditions import Checker
    from mmrewrite.deploy.sources import Example, ModelRequest, SourcedModel, register_model_source

__all__ = [
    "Artifact",
    "Backend",
    "BuildOptions",
    "Captured",
    "Checker",
    "Example",
    "ModelRequest",
    "NotRunnable",
    "Session",
    "SourcedModel",
    "register_backend",
    "register_model_source",
]

import_on_use(globals())  # so that a backend's files can be run without torch
