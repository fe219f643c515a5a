"""The model that a command works on, with its example, named by options or by the config."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.backends.base import get_backend
from mmrewrite.config import DeployConfig, values
from mmrewrite.core.environment import Environment
from mmrewrite.deploy.sources import Example, SourcedModel, load_model, read_inputs
from mmrewrite.errors import ConfigError

if TYPE_CHECKING:
    from torch import nn

_KEYS = ("model", "checkpoint", "checkpoint_key", "inputs", "model_options")


@dataclass(frozen=True)
class Subject:
    source: SourcedModel
    example: Example

    @property
    def model(self) -> nn.Module:
        return self.source.module

    @property
    def args(self) -> tuple[Any, ...]:
        return self.example.args

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self.example.kwargs)

    def first_input(self, config: DeployConfig) -> str:
        from mmrewrite.capture.inputs import positional_names

        positional = positional_names(self.model, len(self.args))[: len(self.args)]
        for name in (*config.ir.input_names, *positional, *self.kwargs):
            return name
        raise ConfigError("The model has no input whose axes could vary.")

    def natural_axes(self, config: DeployConfig) -> dict[str, Any] | None:
        """Text comes in any length, so its axes vary unless the config or backend says no."""
        axes = self.example.dynamic_axes
        if not axes or config.ir.dynamic_axes is not None or self.args:
            return None
        try:
            names = sorted({str(name) for each in axes.values() for name in each.values()})
            get_backend(config.backend).validate(config.build, names)
        except ConfigError:
            return None
        renamed = dict(zip(self.kwargs, config.ir.input_names, strict=False))
        return {renamed.get(name, name): dict(each) for name, each in axes.items()}


def model_of(
    config: DeployConfig,
    spec: str | None = None,
    checkpoint: str | None = None,
    options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    checkpoint_key: str | None = None,
) -> SourcedModel:
    """What is given wins over the config's keys of the same names."""
    _refuse_misspellings(config.raw)
    if spec is None and config.raw.get("model") is None:
        raise ConfigError("No model is named. Give --model SPEC, or `model` in the config.")
    if spec is None:
        spec = values.text(config.raw.get("model"), "The config's model")
        file, colon, factory = spec.rpartition(":")
        spec = f"{config.find(file)}{colon}{factory}" if file.endswith(".py") else spec
    if checkpoint is None and config.raw.get("checkpoint") is not None:
        checkpoint = str(config.find(values.text(config.raw.get("checkpoint"), "checkpoint")))
    if checkpoint_key is None and config.raw.get("checkpoint_key") is not None:
        checkpoint_key = values.text(config.raw.get("checkpoint_key"), "checkpoint_key")
    return load_model(
        spec,
        None if checkpoint is None else os.path.expanduser(checkpoint),
        checkpoint_key=checkpoint_key,
        trust_code=trust_code,
        options={
            **values.mapping(config.raw.get("model_options"), "model_options"),
            **(options or {}),
        },
        block_plugins=Environment.of(config.raw).block_plugins,
    )


def example_of(config: DeployConfig, model: SourcedModel, inputs: Sequence[str] = ()) -> Example:
    """Use `inputs`, else the config's, else its usual shapes, else the model's own example."""
    usual = [each.opt for each in config.ranges.values() if each.opt]
    configured = written_inputs(config.raw.get("inputs"), config.find)
    given = inputs or configured or ["x".join(map(str, shape)) for shape in usual]
    size = config.ir.input_shape
    if size is None and len(usual) == 1 and len(usual[0]) == 4:
        size = usual[0][3], usual[0][2]
    return read_inputs(model, given, size)


def written_inputs(given: Any, find: Callable[[str], Path] = Path) -> list[str]:
    """Spell a config's `inputs` (one, a list, or a dict by keyword) as `--input` takes them."""

    def written(value: object) -> str:
        if isinstance(value, (list, tuple)):
            return "x".join(map(str, values.shape(value, "A shape in inputs", least=1) or ()))
        text = values.text(value, "Each of the inputs")
        return str(find(text)) if os.path.isfile(find(text)) else text

    if isinstance(given, Mapping) or not given:
        return [f"{name}={written(value)}" for name, value in (given or {}).items()]
    several = isinstance(given, (list, tuple)) and not isinstance(given[0], int)
    return [written(value) for value in (given if several else [given])]


def _refuse_misspellings(cfg: Any) -> None:
    """A misspelt `checkpoint` would otherwise deploy the wrong weights."""
    absent = [key for key in _KEYS if key not in cfg]
    for key in cfg.keys() - {*_KEYS, "mode"}:
        for meant in difflib.get_close_matches(str(key), absent, n=1, cutoff=0.8):
            if abs(len(meant) - len(str(key))) <= 1:
                raise ConfigError(f"A config has no key {key!r}. Did you mean {meant!r}?")
