"""Turn the values that a model passes around into the nodes of the graph being recorded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from mmrewrite.graph.layout import flatten_tree, is_tensor
from mmrewrite.graph.module import join, member_name
from mmrewrite.graph.runtime import rebuild
from mmrewrite.graph.sources import ConstantSource, Source, find_source
from mmrewrite.graph.tracing.callers import current_location, model_frames
from mmrewrite.graph.tracing.scope import Scope
from mmrewrite.graph.tracing.symbols import is_symbol
from mmrewrite.torch_compat.tracing import members_of


@dataclass
class CapturedTensor:
    """A tensor that is no input, weight or result. `before` is its value when first seen."""

    tensor: torch.Tensor
    before: torch.Tensor
    source: Source
    name: str
    location: str
    is_written: bool = False
    nodes: list[tuple[Scope, fx.Node]] = field(default_factory=list)


class Values:
    """Knows which scope each value is in.

    A graph takes values only through its arguments, its results and its own module's members.
    Where one goes round these, the modules in its way are added to `inlined`, for the next attempt.
    """

    def __init__(self, model: nn.Module, inlined: set[int], surroundings: Callable[[], Any]):
        self.scope = Scope(model, "", None, surroundings)
        self.inlined = inlined
        self.captured: dict[int, CapturedTensor] = {}
        self.paths: dict[int, list[str]] = defaultdict(list)
        self._left_in: dict[int, Scope] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            path = ".".join(map(member_name, path.split(".")))
            self.paths[id(module)].append(path)
            for name, tensor in tensors_of(module).items():
                self.paths[id(tensor)].append(join(path, member_name(name)))

    def enter(self, module: nn.Module, path: str) -> Scope:
        outer = self.scope
        self.scope = Scope(module, join(outer.path, path), outer, outer.surroundings)
        return self.scope

    def leave(self) -> None:
        scope = self.scope
        self._left_in.update(dict.fromkeys(scope.entries, scope))
        self.scope = scope.parent or scope

    def is_leaf(self, value: Any) -> bool:
        if is_tensor(value) or is_symbol(value):
            return True
        return type(value) is torch.device and id(value) in self.scope.entries

    def argument(self, value: Any) -> Any:
        """Return `value` as an argument of an fx node."""
        kind = type(value)
        if kind in (fx.Node, int, float, bool, str, type(None)):
            return value
        if self.is_leaf(value):
            return self.node_for(value)
        if kind in (tuple, torch.Size, list):
            return (list if kind is list else tuple)(map(self.argument, value))
        if kind is dict:
            return {key: self.argument(item) for key, item in value.items()}
        if kind is slice:
            return slice(*self.argument((value.start, value.stop, value.step)))
        if kind is np.ndarray:
            return value.copy()
        spec, leaves = flatten_tree(value, is_leaf=self.is_leaf)
        if spec.kind is None:
            return value
        args = (spec, *(self.node_for(leaf) for _, leaf in leaves))
        name = kind.__name__.lower()
        return self.scope.emit("call_function", rebuild, args, name=name, optional=True)

    def node_for(self, value: Any) -> Any:
        scope = self.scope
        if (node := scope.node_of(value)) is not None:
            return node
        if id(value) in self.paths:
            return scope.bind(value, self.attribute(value))
        if id(value) not in self.captured and self._has_escaped(value):
            return scope.bind(value, scope.emit("get_attr", "unreachable", name="unreachable"))
        return value.value if is_symbol(value) else self._constant(value)

    def attribute(self, member: Any, name: str = "", **meta: Any) -> fx.Node:
        """Emit the reading of a weight or a submodule, or of the attribute `name` of one."""
        path = join(self.path_to(member), name)
        label = "_".join(path.split(".")[-2:]) or "module"
        label = f"layer_{label}" if label[0].isdigit() else label
        return self.scope.emit("get_attr", path, name=label, optional=True, **meta)

    def path_to(self, member: Any) -> str:
        """Return a member's path from the current module, if it is inside that."""
        paths = self.paths[id(member)]
        for scope in self.scope.lineage():
            prefix = f"{scope.path}." if scope.path else ""
            for path in paths:
                if f"{path}.".startswith(prefix):
                    return path[len(prefix) :]
            self.inlined.add(id(scope.module))
        raise AssertionError("every path starts at the root")

    def _has_escaped(self, value: Any) -> bool:
        ours = self.scope.lineage()
        holder = next((scope for scope in ours if id(value) in scope.entries), None)
        holder = holder or self._left_in.get(id(value))
        if holder is not None:
            self.inlined.update(id(scope.module) for scope in set(ours) ^ set(holder.lineage()))
        return holder is not None

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self.captured:
            source = find_source(model_frames(), lambda value: _is_behind(tensor, value))
            self.captured[id(tensor)] = CapturedTensor(
                tensor,
                tensor.detach().clone(),
                source or ConstantSource(current_location()),
                f"_constant{len(self.captured)}",
                current_location(),
            )
        found = self.captured[id(tensor)]
        name = str(getattr(found.source, "name", "constant")).lower()
        meta = {"constant": True, "source": found.source, "optional": True}
        node = self.scope.emit("get_attr", found.name, name=name, **meta)
        found.nodes.append((self.scope, node))
        return self.scope.bind(tensor, node)


def _is_behind(tensor: torch.Tensor, value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return tensor.layout is torch.strided and value.ctypes.data == tensor.data_ptr()
    return value is tensor


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters, buffers and plain tensor attributes."""
    parameters, buffers, _ = members_of(module)
    members = {**dict(parameters.items()), **dict(buffers.items()), **vars(module)}
    return {name: value for name, value in members.items() if is_tensor(value)}
