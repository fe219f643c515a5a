"""The names of a model's classes, from its checkpoint or its config's data set."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmrewrite.libraries.openmmlab.pipeline import dataset_of


def class_names(cfg: Any, checkpoint: Any, count: int) -> list[str]:
    """Return the first list that has a name for each of `count` classes, or else an empty one."""
    for names in _candidates(cfg, checkpoint):
        if isinstance(names, (list, tuple)) and len(names) == count:
            return [str(name) for name in names]
    return []


def _candidates(cfg: Any, checkpoint: Any) -> Iterator[Any]:
    meta = checkpoint.get("meta")
    yield _entry(_entry(meta, "dataset_meta"), "classes")
    yield _entry(meta, "CLASSES")  # as in OpenMMLab 1.x
    dataset = dataset_of(cfg)
    for names in (_entry(dataset.get("metainfo"), "classes"), dataset.get("classes")):
        if isinstance(names, str):
            with contextlib.suppress(OSError):
                names = Path(names).read_text().splitlines()
        yield names
    if dataset.get("type"):
        from mmengine.registry import DATASETS

        kind = dataset["type"]
        with DATASETS.switch_scope_and_registry(cfg.get("default_scope")) as registry:
            kind = registry.get(kind) if isinstance(kind, str) else kind
        yield _entry(getattr(kind, "METAINFO", None), "classes")


def _entry(mapping: Any, key: str) -> Any:
    if not isinstance(mapping, Mapping):
        return None
    return mapping.get(key, mapping.get(key.upper()))
