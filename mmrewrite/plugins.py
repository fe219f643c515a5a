"""What a plugin needs in order to add a backend or a model source. Rules need only `mmrewrite`."""

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, register_backend
from mmrewrite.core.conditions import Checker
from mmrewrite.deploy.sources import Example, ModelRequest, SourcedModel, register_model_source

__all__ = [
    "Artifact",
    "Backend",
    "BuildOptions",
    "Checker",
    "Example",
    "ModelRequest",
    "SourcedModel",
    "register_backend",
    "register_model_source",
]
