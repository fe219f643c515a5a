"""Where the command line gets a model, its weights and its example inputs."""

from mmrewrite.deploy.sources.base import (
    Example,
    ModelRequest,
    SourcedModel,
    register_model_source,
)
from mmrewrite.deploy.sources.inputs import read_inputs
from mmrewrite.deploy.sources.models import load_model
from mmrewrite.deploy.sources.recognition import describe

__all__ = [
    "Example",
    "ModelRequest",
    "SourcedModel",
    "describe",
    "load_model",
    "read_inputs",
    "register_model_source",
]
