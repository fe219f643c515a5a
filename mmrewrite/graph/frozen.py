"""List the globals that a model's code reads, as an export freezes them into the file."""

from __future__ import annotations

import dis
import inspect
import itertools
import numbers
import operator
import reprlib
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.core.sections import Section, add_section
from mmrewrite.graph.sources import (
    MAX_DEPTH,
    AttrSource,
    GetItemSource,
    GlobalSource,
    Source,
    root_of,
)
from mmrewrite.source.scopes import code_objects

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LOADS_A_KEY = ("LOAD_CONST", "LOAD_SMALL_INT")
_TEXT = "The file keeps the value that each had during the export. To vary one, make it an input."


def report_frozen_globals(model: nn.Module) -> None:
    """Add them to the report of the export under way."""
    rows: dict[tuple[str, Any], dict[str, str]] = {}
    for source, value, location in _global_reads(model):
        module = getattr(root_of(source), "module", None)
        row = {"global": str(source), "module": str(module), "value": _summary(value)}
        rows.setdefault((str(source), module), {**row, "read at": location})
    if rows:
        add_section(Section("Frozen globals", [_TEXT], list(rows.values())))


def _global_reads(model: nn.Module) -> Iterator[tuple[Source, Any, str]]:
    """Read the user's own code from each `forward` on. A branch that isn't taken counts too."""
    pending: list[tuple[Any, type | None]] = []
    for module in model.modules():
        pending += [
            (item, type(module))
            for item in (inspect.getattr_static(type(module), "forward"), *vars(module).values())
            if callable(item)
        ]
        yield from _traced_constants(module)
    seen = set()
    while pending:
        function, owner = pending.pop()
        function = _own_function(function)
        if function is None or (function, owner) in seen:
            continue
        seen.add((function, owner))
        for code in code_objects(function.__code__):
            bases = owner.__mro__ if owner else ()
            pending += [
                (vars(b)[n], owner)
                for n in code.co_names
                for b in bases
                if n in vars(b) and n != "__init__"
            ]
            for source, value, location in _loads(code, function.__globals__):
                if callable(value):
                    pending.append((value, None))
                else:
                    yield source, value, location


def _traced_constants(module: nn.Module) -> Iterator[tuple[Source, Any, str]]:
    graph = getattr(vars(module).get("routine"), "graph", None)
    for node in graph.find_nodes(op="get_attr") if isinstance(graph, torch.fx.Graph) else ():
        if isinstance(root_of(node.meta.get("source")), GlobalSource):
            yield (
                node.meta["source"],
                operator.attrgetter(node.target)(module),
                node.meta["location"],
            )


def _own_function(function: Any) -> FunctionType | None:
    function = getattr(function, "fget", None) if isinstance(function, property) else function
    function = getattr(function, "__func__", function) if inspect.isroutine(function) else None
    function = function and inspect.unwrap(function)
    if not isinstance(function, FunctionType) or not _is_own(function.__code__.co_filename):
        return None
    return None if str(function.__module__).startswith("mmrewrite.") else function


def _is_own(file: str | None) -> bool:
    return file is not None and not file.startswith((*_INSTALLED, "<frozen"))


def _loads(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[Source, Any, str]]:
    """Yield each global's data or function, following `NAME.attribute["key"]` as far as it goes."""
    steps = list(dis.get_instructions(code))
    for index, step in enumerate(steps):
        if step.opname != "LOAD_GLOBAL" or step.argval not in scope:
            continue
        source: Source = GlobalSource(step.argval, scope.get("__name__"))
        source, value = _followed(
            source, scope[step.argval], steps[index + 1 : index + 2 * MAX_DEPTH + 2]
        )
        if callable(value) or _is_data(value):
            yield source, value, f"{code.co_filename}:{step.positions and step.positions.lineno}"


def _followed(source: Source, value: Any, steps: list[dis.Instruction]) -> tuple[Source, Any]:
    for step, after in itertools.pairwise(steps):
        key, is_item = step.argval, step.opname in _LOADS_A_KEY and _is_subscript(after)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and key in getattr(value, "__dict__", ()):
            if isinstance(value, ModuleType) and not _is_own(vars(value).get("__file__")):
                break
            source, value = AttrSource(source, key), vars(value)[key]
        elif is_item and isinstance(value, dict) and key in value:
            source, value = GetItemSource(source, key), value[key]
        elif not _is_subscript(step):
            break
    return source, value


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _is_data(value: Any, depth: int = MAX_DEPTH) -> bool:
    if isinstance(value, (list, tuple, dict)):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, 8)
        return depth > 0 and any(_is_data(item, depth - 1) for item in items)
    return isinstance(value, (torch.Tensor, np.ndarray, numbers.Number))


def _summary(value: Any) -> str:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return reprlib.repr(value)
