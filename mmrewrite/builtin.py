"""Declare the built-in rules. It is loaded by the same route as a plugin."""

import importlib
import pkgutil

# Graph rules of equal `order` run as they are declared, so a backend's come first.
for _package in ("mmrewrite.backends", "mmrewrite.rules", "mmrewrite.libraries"):
    _path = importlib.import_module(_package).__path__
    for _module in pkgutil.walk_packages(_path, f"{_package}."):
        if _package != "mmrewrite.backends" or "rules" in _module.name.split("."):
            importlib.import_module(_module.name)
