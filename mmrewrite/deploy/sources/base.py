"""Model sources: functions that build a model, and its preprocessing, from a name."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from mmrewrite.core.optional import import_optional
from mmrewrite.core.plugins import Tier, load_plugins, plugin_of
from mmrewrite.errors import ConfigError

if TYPE_CHECKING:
    from torch import nn

    from mmrewrite.deploy.tasks.base import SourcedTask

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Example:
    """The arguments of one call of a model.

    `dynamic_axes`, by keyword, vary unless the config says otherwise, as the length of a text does.
    `ignored` are keywords that the preprocessing also gives, and that the model takes and ignores.
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    dynamic_axes: Mapping[str, Mapping[int, Any]] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()


@dataclass(frozen=True)
class ModelRequest:
    """What a model source is asked to build.

    `name` follows the colon in `--model`, and `options` are `--model-options`. With
    `has_checkpoint`, no weights need be fetched. Only with `trust_code` may downloaded code run.
    `metadata` is the checkpoint's dict, in which a library may have saved its classes.
    """

    name: str
    has_checkpoint: bool = False
    trust_code: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SourcedModel:
    """A model, with the preprocessing that makes one batch of images, texts or audio for it.

    `example` is used when no input is given: an `Example`, or inputs as on the command line.
    `notes` are warnings for the user; one that starts "Without --task" is shown only then.
    `convert_weights` turns a checkpoint's state dict into the module's, where the library saves it
    in another form. `tasks` are those that the model fits, best first.
    """

    module: nn.Module
    prepare_images: Callable[[Sequence[Path], Size | None], Example] | None = None
    prepare_texts: Callable[[Sequence[str]], Example] | None = None
    example: Example | Sequence[str] = ()
    notes: Sequence[str] = ()
    convert_weights: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    tasks: Sequence[SourcedTask] = ()
    prepare_audio: Callable[[Sequence[Path]], Example] | None = None


ModelSource = Callable[[ModelRequest], "SourcedModel | nn.Module"]
Recognizer = Callable[["nn.Module", bool], SourcedModel | None]


class _Source(NamedTuple):
    prefix: str
    build: ModelSource
    recognize: Recognizer | None


SOURCES: dict[tuple[bool, str], _Source] = {}  # by whether it is built in, and by prefix
_loaded: weakref.WeakValueDictionary[int, SourcedModel] = weakref.WeakValueDictionary()


def register_model_source(
    prefix: str, *, recognize: Recognizer | None = None
) -> Callable[[ModelSource], ModelSource]:
    """Decorate a function that builds the model for `--model PREFIX:NAME` from a `ModelRequest`.

    `recognize(module, trust_code)` is asked about a model that other code built. It returns a
    `SourcedModel` with the library's preprocessing, or None if the model isn't the library's.
    """

    def record(build: ModelSource) -> ModelSource:
        plugin = plugin_of(getattr(build, "__module__", None) or "")
        is_built_in = plugin is not None and plugin.tier is Tier.BUILTIN
        SOURCES[is_built_in, prefix] = _Source(prefix, build, recognize)
        return build

    return record


def _sources(built_in: bool) -> list[_Source]:
    return [source for (is_built_in, _), source in SOURCES.items() if is_built_in == built_in]


def sources_by_prefix() -> dict[str, ModelSource]:
    """Return the source for each prefix. A plugin's or a user's replaces a built-in one."""
    return {each.prefix: each.build for each in (*_sources(True), *_sources(False))}


def remember(model: SourcedModel) -> None:
    """Have `describe` return `model` for its module, for as long as somebody holds `model`."""
    _loaded[id(model.module)] = model


def describe(module: Any, trust_code: bool = False) -> SourcedModel:
    """Return a model that is already built, with its library's preprocessing if that is known."""
    if known := _loaded.get(id(module)):
        return known
    for source in (*_sources(False), *_sources(True)):
        if source.recognize and (found := source.recognize(module, trust_code)):
            return found
    return SourcedModel(module)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module, or the network in it if it is a library's front end, such as `YOLO`.

    A front end has no `forward`, and its `train`, which a parent's `eval` calls, starts training.
    """
    from torch.nn import Module

    for name, each in module.named_modules():
        has_no_forward = inspect.getattr_static(type(each), "forward") is Module.forward
        if has_no_forward and type(each).train is not Module.train:
            load_plugins(block=["*"])  # the built-in sources; a config decides on the others
            if (network := describe(each).module) is each:
                continue
            if not name:
                return network
            raise ConfigError(
                f"The model's {name} is a {type(each).__name__}, on which eval() would start a "
                "training run. Keep only its network, such as its `.model`, in your module."
            )
    return module


def import_library(library: str) -> ModuleType:
    """Import an optional library, or raise a `ConfigError` that says how to install it."""
    return import_optional(library, f"This model needs {library}", library)
