"""What a model source is: a function from a name to a model that knows how to feed itself."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mmrewrite.errors import ConfigError, summarize

if TYPE_CHECKING:
    from torch import nn

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Example:
    """One call of a model. `dynamic_axes`, by keyword, are those that vary by their nature.

    `ignored` are keywords that the preprocessing also gives, and that the model takes and ignores.
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dynamic_axes: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelRequest:
    """`name` is what follows the colon. With `has_checkpoint`, no weights need be fetched."""

    name: str
    has_checkpoint: bool = False
    trust_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SourcedModel:
    """A model, with its own ways to make one batch of images or of texts.

    `example` is used when no input is given: an `Example`, or inputs as on the command line.
    `notes` are warnings for the user. `convert_weights` turns a checkpoint's state dict into the
    module's, where the library saves it in another form.
    """

    module: nn.Module
    prepare_images: Callable[[Sequence[Path], Size | None], Example] | None = None
    prepare_texts: Callable[[Sequence[str]], Example] | None = None
    example: Example | Sequence[str] = ()
    notes: Sequence[str] = ()
    convert_weights: Callable[[dict[str, Any]], dict[str, Any]] | None = None


ModelSource = Callable[[ModelRequest], "SourcedModel | nn.Module"]

SOURCES: dict[str, ModelSource] = {}


def register_model_source(prefix: str) -> Callable[[ModelSource], ModelSource]:
    """Decorate a function that builds the model for `--model PREFIX:NAME`."""

    def record(source: ModelSource) -> ModelSource:
        SOURCES[prefix] = source
        return source

    return record


def require(library: str) -> ModuleType:
    try:
        return importlib.import_module(library)
    except ImportError as error:
        raise ConfigError(
            f"This model needs {library} ({summarize(error)}). "
            f"Install it with: pip install {library}"
        ) from error
