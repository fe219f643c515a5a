"""Import Ultralytics and open its model files, with no download and no change to its settings."""

from __future__ import annotations

import atexit
import logging
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np

from mmrewrite import ConfigError
from mmrewrite.plugins import did_you_mean, import_library, summarize

_PLAIN_ACTIVATION = re.compile(r"(torch\.)?nn\.\w+\([\w .,=-]*\)")


def import_ultralytics(module: str = "") -> ModuleType:
    """Import the package, or one of its modules. `import mmrewrite` has set it offline already.

    Its first import writes a settings file, so it gets a folder of its own. It also limits child
    processes to one thread, and changes how Pillow opens files and NumPy prints. Those are undone.
    """
    if "ultralytics" not in sys.modules:
        folder = tempfile.mkdtemp(prefix="ultralytics-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        pillow, logger = import_library("PIL.Image"), logging.getLogger("ultralytics")
        with (
            mock.patch.dict(os.environ, YOLO_CONFIG_DIR=folder),
            mock.patch.object(pillow, "open", pillow.open),
            mock.patch.object(logger, "disabled", True),  # as it announces that file
            np.printoptions(),
        ):
            import_library("ultralytics")
    return import_library(f"ultralytics.{module}" if module else "ultralytics")


def from_checkpoint(name: str, trust_code: bool) -> Any:
    """Return the `YOLO` in a `.pt` file."""
    path = Path(name).expanduser()
    if not path.is_file():
        hint = did_you_mean(str(path), map(str, path.parent.glob("*.pt")))
        raise ConfigError(
            f"There is no file {name!r}, and Ultralytics' weights are never downloaded.{hint} "
            "Give the path of the file, or a .yaml for random weights."
        )
    if not trust_code:
        raise ConfigError(
            f"{name} is a pickle, and opening it runs any code in it. Add --trust-code if you "
            "trust the file, or name the model's .yaml and give a state dict as --checkpoint."
        )
    yolo = import_ultralytics().YOLO
    with tempfile.TemporaryDirectory() as folder:
        # Ultralytics changes some names, such as yolov5n.pt, and downloads the file of the new one.
        copy = str(shutil.copyfile(path, Path(folder, "weights.pt")))
        try:
            return yolo(copy)
        except Exception as error:
            raise ConfigError(
                f"Ultralytics can't open {name} ({summarize(error, 400).replace(copy, name)}). "
                "Give a checkpoint that it wrote, or a .yaml with a state dict as --checkpoint."
            ) from error


def from_architecture(name: str, trust_code: bool, changes: dict[str, Any]) -> Any:
    """Return a `YOLO` with random weights, from a YAML file and `changes` to its entries."""
    library, path = import_ultralytics(), Path(name).expanduser()
    try:
        layout = import_ultralytics("nn.tasks").yaml_model_load(path) | changes
    except FileNotFoundError as error:
        shipped = Path(library.__path__[0]).glob("cfg/models/*/*.yaml")
        hint = did_you_mean(path.name, [file.name for file in shipped])
        raise ConfigError(
            f"{name} is neither a file nor one of Ultralytics' models, such as yolo11n.yaml.{hint}"
        ) from error
    if not all(isinstance(layout.get(key), list) for key in ("backbone", "head")):
        raise ConfigError(f"{name} has no `backbone` and `head`. Name a model's file.")
    layers = layout["backbone"] + layout["head"]
    if not trust_code and (code := _code_in(layout.get("activation"), layers)):
        raise ConfigError(
            f"Ultralytics would run {code!r} in {name} as Python. Add --trust-code if you trust it."
        )
    for *_, kind, arguments in layers:
        if kind == "TorchVision":
            arguments[2:3] = [None]  # the weights to download
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, path.name)  # as the name gives the model's scale
        import_ultralytics("utils").YAML.save(copy, layout)
        return library.YOLO(str(copy))


def _code_in(activation: Any, layers: list[Any]) -> str | None:
    """Return an entry that is more than a layer: Ultralytics evaluates or calls what they name."""
    if activation and not _PLAIN_ACTIVATION.fullmatch(str(activation)):
        return str(activation)
    known = vars(import_ultralytics("nn.tasks"))
    for *_, kind, _ in layers:
        found = known.get(kind)
        is_layer = isinstance(found, type) and found.__module__.startswith("ultralytics.nn.modules")
        if found is not None and not is_layer:
            return str(kind)
    return None
