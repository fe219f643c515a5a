"""Where the command line gets a model, its weights and its example inputs."""

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use
from mmrewrite.deploy.sources.base import (
    Example,
    ModelRequest,
    SourcedModel,
    describe,
    register_model_source,
)

if TYPE_CHECKING:
    from mmrewrite.deploy.sources.inputs import read_inputs
    from mmrewrite.deploy.sources.models import load_model

__all__ = [
    "Example",
    "ModelRequest",
    "SourcedModel",
    "describe",
    "load_model",
    "read_inputs",
    "register_model_source",
]

import_on_use(globals())  # so that the command line, and a source's declaration, need no torch
