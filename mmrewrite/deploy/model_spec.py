"""Build the model that a `ModelSpec` names, and its example inputs."""

from __future__ import annotations

import os
from collections.abc import Sequence

from mmrewrite.config import DeployConfig
from mmrewrite.config.model import ModelSpec
from mmrewrite.deploy.sources import Example, SourcedModel, load_model, read_inputs
from mmrewrite.errors import ConfigError


def model_of(config: DeployConfig, spec: ModelSpec, trust_code: bool = False) -> SourcedModel:
    """Build the model with its weights. `trust_code` lets a hub model's own code run."""
    if spec.model is None:
        raise ConfigError("No model is named. Give --model SPEC, or `model` in the config.")
    return load_model(
        spec.model,
        None if spec.checkpoint is None else os.path.expanduser(spec.checkpoint),
        checkpoint_key=spec.checkpoint_key,
        trust_code=trust_code,
        options=spec.model_options,
        block_plugins=config.block_plugins,
    )


def example_of(config: DeployConfig, model: SourcedModel, inputs: Sequence[str] = ()) -> Example:
    """Use `inputs`, else the config's, else its usual shapes, else the model's own example."""
    usual = [each.opt for each in config.ranges.values() if each.opt]
    given = inputs or config.written_inputs() or ["x".join(map(str, shape)) for shape in usual]
    shape = config.ir.input_shape
    size = (shape[0], shape[1]) if shape else None
    if size is None and len(usual) == 1 and len(usual[0]) == 4:
        size = usual[0][3], usual[0][2]
    return read_inputs(model, given, size)
