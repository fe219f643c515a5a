"""Declare the built-in rules and model sources. It is loaded by the same route as a plugin."""

import importlib
import pkgutil

# Model sources are listed, and asked to recognize a model, in the order of their declaration.
_NAMES = ("torchvision", "timm", "transformers", "openmmlab", "monai", "ultralytics")
_LIBRARIES = [f"libraries.{name}" for name in _NAMES]

# Graph rules of equal `order` run as they are declared, so a backend's come first.
for _name in ("backends", "rules", *_LIBRARIES):
    _package = importlib.import_module(f"mmrewrite.{_name}")
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        if _name != "backends" or "rules" in _module.name.split("."):
            importlib.import_module(_module.name)
