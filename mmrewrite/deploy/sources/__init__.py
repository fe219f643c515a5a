"""Where the command line gets a model, its weights and its example inputs."""

from mmrewrite.deploy.sources.base import (
    Example,
    ModelRequest,
    SourcedModel,
    register_model_source,
)
from mmrewrite.deploy.sources.inputs import read_inputs
from mmrewrite.deploy.sources.models import load_model

__all__ = [
    "Example",
    "ModelRequest",
    "SourcedModel",
    "load_model",
    "read_inputs",
    "register_model_source",
]
