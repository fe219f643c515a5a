"""One variant of a part as a model to export: the part's arguments in, flat outputs out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

from mmrewrite.capture.inputs import Inputs
from mmrewrite.capture.sizes.traced_arrays import TracedArray
from mmrewrite.capture.structure import children, with_items
from mmrewrite.core.annotations import signature_of
from mmrewrite.deploy.pipeline.effects import RESULT, Arguments, Effects, Source, Unstorable, follow
from mmrewrite.deploy.pipeline.parts import Site, modules_in
from mmrewrite.deploy.pipeline.sampling import named_arguments
from mmrewrite.runtime.variants import named_values


@dataclass
class Expected:
    """What the recorded calls did. `deviation` says how a later call in PyTorch did otherwise."""

    effects: Effects
    changed: Collection[str]
    deviation: str | None = field(default=None, init=False)


class PartFunction(nn.Module):
    """Calls the function at `site`. The inputs at the paths `numbers` reach it as Python numbers.

    Set `expected` before an export. It is a function, so that copies of the module share it and no
    snapshot of the module's attributes restores it.
    """

    expected: Callable[[], Expected]

    def __init__(self, site: Site, numbers: Sequence[str] = ()):
        super().__init__()
        self._attribute, self._numbers = site.attribute, numbers
        *steps, last = site.path.split(".")
        # Messages and the names of weights start with the owner's name.
        name = last if last != site.attribute else steps[-1] if steps else "app"
        self._name = f"{name}_" if hasattr(self, name) or name in ("held", "expected") else name
        setattr(self, self._name, site.owner)
        if not isinstance(site.owner, nn.Module):  # so that rules and quantizers find its modules
            self.held = nn.ModuleList(outermost(modules_in(site.owner).values()))
        self.forward = functools.partial(self._forward)
        with contextlib.suppress(TypeError, ValueError):
            self.forward.__signature__ = signature_of(self._function())  # type: ignore[attr-defined]

    def observe(
        self, inputs: Inputs, changed: Collection[str] = ()
    ) -> tuple[Any, Arguments, Effects]:
        """Call in PyTorch. Return the result, the arguments as they were, and the effects."""
        inputs = self._with_numbers(inputs)
        arguments = Arguments(named_arguments(self._function(), inputs))
        result = self._function()(*inputs.args, **inputs.kwargs)
        return result, arguments, arguments.effects(result, changed)

    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(getattr(self, self._name), self._attribute)
        return function

    def _with_numbers(self, inputs: Inputs) -> Inputs:
        return convert(self._function(), inputs, self._numbers, _as_number)

    def _forward(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        expected, inputs = self.expected(), Inputs(args, kwargs)
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            inputs = self._with_numbers(inputs)
            values = named_values(named_arguments(self._function(), inputs), children)
            result = self._function()(*inputs.args, **inputs.kwargs)
            return _outputs(expected.effects.sources, result, values)
        try:
            result, arguments, effects = self.observe(inputs, expected.changed)
            if effects == expected.effects:
                return _outputs(expected.effects.sources, result, arguments.values)
            expected.deviation = how_they_differ(expected.effects, effects)
        except Unstorable as error:
            expected.deviation = str(error)
        return {}  # which no file gives, so the check fails


def how_they_differ(usual: Effects, other: Effects) -> str:
    """Say in a clause what `other` does that `usual` doesn't."""
    if paths := sorted(usual.changed ^ other.changed):
        return f"whether it changes {paths[0].removesuffix('[]')} depends on the input"
    where = "its result" if usual.result != other.result else "what it stores in its arguments"
    return f"the structure of {where}, or a text or flag in it, depends on the input"


def outermost(modules: Collection[nn.Module]) -> list[nn.Module]:
    """Return the modules that are no submodule of another."""
    inner = {child for module in modules for child in module.children()}
    return [module for module in modules if module not in inner]


def convert(
    function: Callable[..., Any],
    inputs: Inputs,
    paths: Collection[str],
    change: Callable[[Any], Any],
) -> Inputs:
    """Return the arguments with `change` applied at these paths. Containers are copied."""
    if not paths:
        return inputs

    def converted(path: str, value: Any) -> Any:
        if path in paths:
            return change(value)
        if not any(each.startswith(f"{path}.") for each in paths):
            return value
        items = children(value) or {}
        return with_items(value, {key: converted(f"{path}.{key}", x) for key, x in items.items()})

    named = {name: converted(name, x) for name, x in named_arguments(function, inputs).items()}
    return Inputs(tuple(named.values())[: len(inputs.args)], {k: named[k] for k in inputs.kwargs})


def as_size(count: int) -> torch.Tensor:
    """Return an empty tensor whose first size is `count`.

    A count, such as that of a cache's tokens, is related to sizes and makes others. As a size it
    has a value while it is captured, and the check probes what the capture assumed about it.
    """
    return torch.empty(count, 0, dtype=torch.int64)


def _as_number(tensor: torch.Tensor) -> float:
    return tensor.shape[0] if tensor.dim() else tensor.item()


def as_tensor(value: Any) -> torch.Tensor:
    """Return a tensor, an array or a number as a tensor, with none of a float's digits lost."""
    if torch.is_tensor(value):
        return value
    if isinstance(value, TracedArray):
        return value.tensor
    if isinstance(value, (np.ndarray, np.generic, complex)):
        return torch.as_tensor(value)
    if isinstance(value, (bool, torch.SymBool)):
        return torch.scalar_tensor(value, dtype=torch.bool)  # type: ignore[arg-type]
    is_float = isinstance(value, (float, torch.SymFloat))
    return torch.scalar_tensor(value, dtype=torch.float64 if is_float else torch.int64)


def _outputs(
    sources: Sequence[Source], result: Any, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    outputs: dict[str, Any] = {}
    for source in sources:
        root, keys = source[0], [str(key) for key, _ in source[1]]
        is_unnamed = not keys or isinstance(source[1][0][0], int)
        start = ["next_" + root] if root != RESULT else ["output"] if is_unnamed else []
        name = ".".join([*start, *keys])
        while name in outputs:
            name += "_"
        outputs[name] = as_tensor(follow(source, result, arguments))
    return outputs
