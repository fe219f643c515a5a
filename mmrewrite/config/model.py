"""The keys that name a model and its example: in a config, in a matrix, or as options."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from mmrewrite.config import values
from mmrewrite.config.values import Dict, Name, Positive, Section, Shape
from mmrewrite.errors import ConfigError


@dataclass(frozen=True)
class ModelSpec(Section):
    """Each field is the option of the same name, such as `--checkpoint-key`."""

    model: Name | None = None
    checkpoint: Name | None = None
    checkpoint_key: Name | None = None
    inputs: Any = None  # one, a list, or a dict by keyword
    model_options: Dict[Any, Any] = field(default_factory=dict)

    def written_inputs(self, locate: Callable[[str], str] = str) -> list[str]:
        """Spell `inputs` as `--input` takes them. `locate` may turn a name into a file's path."""

        def written(value: object) -> str:
            if isinstance(value, (list, tuple)):
                return "x".join(map(str, values.read(Shape[Positive], value, "A shape in inputs")))
            return locate(values.name(value, "Each of the inputs"))

        given = self.inputs or {}
        if isinstance(given, Mapping):
            return [f"{name}={written(value)}" for name, value in given.items()]
        several = isinstance(given, (list, tuple)) and not isinstance(given[0], int)
        return [written(value) for value in (given if several else [given])]


def refuse_misspellings(keys: Collection[str]) -> None:
    """Refuse a top-level key that is nearly a `ModelSpec`'s, lest the wrong weights be deployed."""
    absent = [key for key in ModelSpec.known_keys() if key not in keys]
    for key in {*keys} - {*ModelSpec.known_keys(), "mode"}:
        for meant in difflib.get_close_matches(str(key), absent, n=1, cutoff=0.8):
            if abs(len(meant) - len(str(key))) <= 1:
                raise ConfigError(f"A config has no key {key!r}. Did you mean {meant!r}?")
