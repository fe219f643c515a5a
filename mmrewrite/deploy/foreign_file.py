"""Match the inputs of an ONNX file that someone else exported with those of a model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mmrewrite.errors import ExportError, summarize
from mmrewrite.runtime.signature import TensorSpec


def read_foreign_file(
    path: Path, specs: Sequence[TensorSpec]
) -> tuple[list[int], dict[str, dict[int, str]]]:
    """Return which of the model's inputs feeds each of the file's, and the file's dynamic axes."""
    try:
        graph = ir.load(path, format="protobuf").graph
    except Exception as error:
        raise ExportError(f"{path} is not an ONNX file ({summarize(error)}).") from error
    if not graph.outputs:
        raise ExportError(f"{path} is not an ONNX file, or holds a graph with no outputs.")
    inputs = [value for value in graph.inputs if value.name not in graph.initializers]
    fed = _feeds(inputs, specs)
    if fed is None:
        theirs = ", ".join(f"{value.name} {value.shape}" for value in inputs)
        ours = ", ".join(f"{spec.name} {list(spec.shape)}" for spec in specs)
        raise ExportError(
            f"{path} takes ({theirs}), and the example has ({ours}). Give an example that fits."
        )
    axes: dict[str, dict[int, str]] = {}
    sizes: dict[str, Any] = {}
    for value, spec in zip(inputs, (specs[index] for index in fed), strict=True):
        for number, (dim, size) in enumerate(zip(value.shape or (), spec.shape, strict=False)):
            if not isinstance(dim, int):
                name = dim.value
                if not name or sizes.setdefault(name, size) != size:
                    name = f"{spec.name}_axis_{number}"
                axes.setdefault(spec.name, {})[number] = name
    return fed, axes


def _feeds(inputs: Sequence[ir.Value], specs: Sequence[TensorSpec]) -> list[int] | None:
    """Go by name, or else by order. The TorchScript exporter drops inputs that are never read."""
    numbers = {_plain(spec.name): index for index, spec in enumerate(specs)}
    if all(_plain(value.name) in numbers for value in inputs):
        fed = [numbers[_plain(value.name)] for value in inputs]
        return fed if all(_fits(v, specs[i]) for v, i in zip(inputs, fed, strict=True)) else None
    rest = iter(enumerate(specs))
    fed = [next((index for index, spec in rest if _fits(value, spec)), -1) for value in inputs]
    return None if -1 in fed else fed


def _plain(name: str | None) -> str:
    return re.sub(r"\W", "_", name or "")


def _fits(value: ir.Value, spec: TensorSpec) -> bool:
    if value.shape is None:
        return True
    shape = (*spec.shape, 2) if spec.dtype.is_complex else spec.shape
    return len(value.shape) == len(shape) and all(
        not isinstance(dim, int) or dim == size
        for dim, size in zip(value.shape, shape, strict=True)
    )
