"""Models that the user's own files define: `file.py:factory`, `module:factory`, or a config."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from mmrewrite.config.files import read_config
from mmrewrite.config.parse import import_modules, importable_from
from mmrewrite.deploy.sources.base import Example, ModelRequest, SourcedModel, describe
from mmrewrite.errors import ConfigError, did_you_mean


class Pipeline(torch.nn.Module):
    """An application and its scenario, in the place of a model."""

    def __init__(self, app: object, scenario: Callable[[], Any]):
        super().__init__()
        self.given = app, scenario

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError("This factory gives an application and a scenario. Only deploy takes it.")


def from_factory(request: ModelRequest, hint: str = "") -> SourcedModel:
    """The factory is a model, or returns one, or returns `(model, args)` with optional kwargs.

    For a pipeline it returns `(app, scenario)`.
    """
    where, _, name = request.name.rpartition(":")
    made: Any = _import_file(Path(where)) if where.endswith(".py") else _import(where, hint)
    for part in name.split("."):
        if not hasattr(made, part):
            raise ConfigError(f"{where} has no {name!r}.{did_you_mean(part, dir(made))}")
        made = getattr(made, part)
    if callable(made) and not isinstance(made, torch.nn.Module):
        made = made(**request.options)
    if isinstance(made, SourcedModel):
        return made
    if isinstance(made, tuple) and len(made) == 2 and callable(made[1]):
        if request.has_checkpoint:
            raise ConfigError("A pipeline takes no checkpoint. Load its weights in the factory.")
        return SourcedModel(Pipeline(*made))
    if isinstance(made, tuple) and len(made) in (2, 3):
        module, args, kwargs = (*made, None)[:3]
        example = Example(tuple(args) if isinstance(args, (tuple, list)) else (args,), kwargs or {})
        return dataclasses.replace(describe(module, request.trust_code), example=example)
    return describe(made, request.trust_code)


def read_model_config(file: str, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """Read a config file as a deploy config is read, and import its `custom_imports`.

    `options` override its values by dotted key. Returns the mmengine `Config`, and a note for each
    import that failed and was allowed to.
    """
    cfg = read_config(file, options)
    return cfg, import_modules(cfg, Path(file).absolute().parent)


def _import(name: str, hint: str) -> ModuleType:
    try:
        with importable_from(Path.cwd()):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"There is no model source or module {name!r}.{hint}") from error


def _import_file(path: Path) -> ModuleType:
    """Import under the name that rules would use for it, with its neighbours importable."""
    path = path.expanduser()
    if not path.is_file():
        hint = did_you_mean(path, path.parent.glob("*.py"))
        raise ConfigError(f"There is no file {str(path)!r}.{hint}")
    path = path.absolute()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.append(str(root))  # for good: the model may import a neighbour when it is called
    importlib.invalidate_caches()
    name = ".".join(parts)
    if _origin(name) == path.resolve():
        return importlib.import_module(name)
    name = f"{path.stem}_{abs(hash(path)):x}".replace(".", "_")  # its own name is taken
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None
