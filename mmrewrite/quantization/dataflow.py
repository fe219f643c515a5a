"""Watch one call of a model, to learn which operation feeds which.

The model runs as it is, so any Python works. What is learnt holds for that call, and is used only
to choose where quantizers go.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mmrewrite.capture.structure import tensors_in
from mmrewrite.quantization.samples import Sample

_NO_OPS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "contiguous", "to", "float")


@dataclass(eq=False)
class Value:
    """One state of a tensor: an in-place operation makes a new value."""

    producer: Step | None = None
    users: list[Step] = field(default_factory=list)

    @property
    def only_user(self) -> Step | None:
        return self.users[0] if len(self.users) == 1 else None


@dataclass(eq=False)
class Step:
    """A call of a leaf module or of a torch function. `inside` lists the modules being run."""

    name: str
    module: nn.Module | None
    inputs: list[Value]
    inside: tuple[nn.Module, ...] = ()
    numbers: tuple[float, ...] = ()
    output: Value = field(default_factory=Value)


@dataclass
class Dataflow:
    """`calls` has the steps of each leaf module, and `entries` each module's first arguments."""

    calls: dict[nn.Module, list[Step]] = field(default_factory=lambda: defaultdict(list))
    entries: dict[nn.Module, list[Value]] = field(default_factory=lambda: defaultdict(list))


def watch(model: nn.Module, sample: Sample, is_leaf: Callable[[nn.Module], bool]) -> Dataflow:
    watcher = _Watcher(is_leaf)
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(watcher.enter))
                undo.enter_context(
                    module.register_forward_hook(watcher.leave, prepend=True, with_kwargs=True)
                )
        with watcher:
            result = sample.run(model)
    watcher.record("return", None, result, None)
    return watcher.flow


class _Watcher(TorchFunctionMode):
    def __init__(self, is_leaf: Callable[[nn.Module], bool]):
        self.is_leaf, self.flow = is_leaf, Dataflow()
        self.stack: list[nn.Module] = []
        self.leaves = 0  # how many of the stack
        self.values: dict[int, tuple[Value, torch.Tensor]] = {}  # holding a tensor keeps its id

    def value_of(self, tensor: torch.Tensor) -> Value:
        return self.values.setdefault(id(tensor), (Value(), tensor))[0]

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        first = args[0] if args else None
        entry = self.value_of(first) if isinstance(first, torch.Tensor) else Value()
        self.flow.entries[module].append(entry)
        self.stack.append(module)
        self.leaves += self.is_leaf(module)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self.stack.pop()
        self.leaves -= self.is_leaf(module)
        if self.is_leaf(module) and not self.leaves:
            self.flow.calls[module].append(self.record("module", module, (args, kwargs), result))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if self.leaves or (name in _NO_OPS and args and result is args[0]):
            return result
        if name in ("setitem", "item", "tolist", "numpy") or tensors_in(result):
            step = self.record(name, None, (args, kwargs), result)
            given = (*args, *(kwargs or {}).values())
            step.numbers = tuple(item for item in given if type(item) in (int, float))
        return result

    def record(self, name: str, module: nn.Module | None, given: Any, result: Any) -> Step:
        inputs = [self.value_of(tensor) for tensor in tensors_in(given)]
        step = Step(name, module, inputs, tuple(self.stack))
        for value in inputs:
            value.users.append(step)
        if isinstance(result, torch.Tensor):
            step.output = Value(step)
            self.values[id(result)] = step.output, result
        return step
