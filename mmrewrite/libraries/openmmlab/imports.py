"""Import OpenMMLab's packages beside mmcv-lite and today's torch, NumPy and transformers.

Their registries import modules on first use, and one package imports another. So each repair is
tied to the module that needs it, and wraps that module's import whenever it comes. They are in
place once the built-in rules are loaded, and so before `custom_imports` or a model's factory.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any
from unittest import mock

from mmrewrite import ConfigError
from mmrewrite.plugins import import_library, summarize

_CODEBASES = ("mmcv", "mmdet", "mmocr", "mmpose", "mmpretrain", "mmseg")
_INSTALL = 'pip install ".[openmmlab]" && pip install --no-deps mmpose==1.3.2'

_REPAIRS: dict[str, Callable[[ModuleType], contextlib.AbstractContextManager[None]]] = {}


def import_codebase(name: str) -> ModuleType:
    """Import and return an OpenMMLab package, such as `"mmdet"`, with the repairs that it needs.

    They also apply to any other of these packages that is imported afterwards. If mmcv has no
    compiled operators, the common ones are supplied for inference.
    """
    if name not in _CODEBASES:
        return import_library(name)
    try:
        return importlib.import_module(name)
    except (ImportError, AssertionError) as error:  # they assert each other's versions
        raise ConfigError(
            f"This model needs {name}, which failed to import ({summarize(error)}). "
            f"In a clone of mmrewrite, install a working set with: {_INSTALL}"
        ) from error


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _REPAIRS:
            return None
        others = (x for x in sys.meta_path if x is not _Finder and hasattr(x, "find_spec"))
        spec: Any = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with _REPAIRS[self.name](module):
            super().exec_module(module)


def _around(module: str) -> Callable[[Callable[[Any], Iterator[None]]], None]:
    """Decorate a generator that gets the module, which is executed at its `yield`."""
    return lambda repair: _REPAIRS.update({module: contextlib.contextmanager(repair)})


@_around("mmcv.ops")
def _compiled_operators(module: Any) -> Iterator[None]:
    from mmrewrite.libraries.openmmlab.operators.extension import supply_extension

    supply_extension()
    yield


@_around("mmpretrain.utils.dependency")
def _without_multimodal_models(module: Any) -> Iterator[None]:
    """They import names that transformers 5 has dropped, and would take every model with them."""
    yield
    if module.satisfy_requirement("transformers>=5.0.0"):
        module.WITH_MULTIMODAL = False
        module.register_multimodal_placeholder = _register_refusals


def _register_refusals(names: list[str], registry: Any) -> None:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ImportError("mmpretrain's multimodal models need an older transformers than 5.")

    registry.register_module(name=names, module=refuse)


@_around("mmocr")
def _beside_the_last_mmdet(module: Any) -> Iterator[None]:
    """mmocr asserts mmdet < 3.2, the next release at its time. It works with 3.2 and 3.3."""
    mmdet = importlib.import_module("mmdet")
    version = mmdet.__version__
    shown = "3.1.0" if version.startswith(("3.2.", "3.3.")) else version
    with mock.patch.object(mmdet, "__version__", shown):
        yield


@_around("imgaug.imgaug")
def _with_scalar_types(module: Any) -> Iterator[None]:
    """mmocr imports imgaug, which reads `np.sctypes` of NumPy 1."""
    import numpy as np

    codes = {"float": "efdg", "int": "bhiq", "uint": "BHIQ"}
    types = {kind: [np.dtype(np.dtype(c).name).type for c in codes[kind]] for kind in codes}
    with mock.patch.object(np, "sctypes", types, create=True):
        yield


@_around("mmpose")
def _with_coco_tools(module: Any) -> Iterator[None]:
    """mmpose's data sets import xtcocotools, a fork of pycocotools that is built for NumPy 1."""
    try:
        importlib.import_module("xtcocotools.mask")
    except (ImportError, ValueError):
        for part in ("", ".mask", ".coco", ".cocoeval"):
            sys.modules[f"xtcocotools{part}"] = importlib.import_module(f"pycocotools{part}")
    yield


@_around("mmpose.apis.inferencers.utils.default_det_models")
def _without_pkg_resources(module: Any) -> Iterator[None]:
    """It asks mmengine for mmpose's folder, and mmengine asks what setuptools has dropped."""
    folder = sys.modules["mmpose"].__path__[0]
    with mock.patch("mmengine.utils.get_installed_path", lambda package: folder):
        yield


sys.meta_path.insert(0, _Finder)
