"""Keep a bounded sample of a part's calls, from which its variants and their axes can be read."""

from __future__ import annotations

import functools
import json
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from mmrewrite.capture.inputs import Inputs, parameters_of, positional_names, replace_tensors
from mmrewrite.capture.structure import Flattener, tensors_in
from mmrewrite.errors import ExportError
from mmrewrite.runtime.structure import Layout, constant, parts

MOST_VARIANTS = 16  # of one part
MOST_VALUES = 8  # a Python number that takes more becomes an input, not a variant for each


@dataclass(frozen=True, eq=False)
class Call:
    """A copy of one call's arguments. `sizes` has each axis of each tensor, and then `numbers`."""

    inputs: Inputs
    sizes: tuple[float, ...]
    numbers: Mapping[str, float]  # the ints and floats among the arguments, by path
    elements: int
    outputs: list[torch.Tensor] = field(default_factory=list)  # the tensors of its result


@dataclass
class Sample:
    """`size` random calls, the largest, and each that shows a size to vary in a new way.

    So sizes that are fixed, or equal to each other, in the sample are so in all `count` calls.
    """

    size: int
    count: int = 0
    _telling: list[Call] = field(default_factory=list)
    _largest: list[Call] = field(default_factory=list)
    _random: list[Call] = field(default_factory=list)
    _classes: list[int] = field(default_factory=list)  # of sizes that have always been equal
    _varied: set[int] = field(default_factory=set)
    _chooser: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def calls(self) -> list[Call]:
        return list(dict.fromkeys([*self._telling, *self._largest, *self._random]))

    def offer(self, sizes: tuple[float, ...], elements: int, copy: Callable[[], Call]) -> None:
        """Count a call, and keep a `copy` of it if there is reason to."""
        self.count += 1
        first = self._telling[0].sizes if self._telling else sizes
        numbering: dict[tuple[int, float], int] = {}
        pairs = zip(self._classes or [0] * len(sizes), sizes, strict=True)
        classes = [numbering.setdefault(pair, len(numbering)) for pair in pairs]
        varied = self._varied | {i for i, size in enumerate(sizes) if size != first[i]}
        is_empty = not all(sizes) and all(all(call.sizes) for call in self._telling)
        if (classes, varied) != (self._classes, self._varied) or is_empty or self.count == 1:
            self._telling.append(copy())
        self._classes, self._varied = classes, varied
        if not self._largest or elements > self._largest[0].elements:
            self._largest = [copy()]
        if len(self._random) < self.size:
            self._random.append(copy())
        elif (index := self._chooser.randrange(self.count)) < self.size:
            self._random[index] = copy()


@dataclass
class Group:
    """Calls that differ only in sizes, values and Python numbers.

    `required` are the arguments that are not at their defaults. `by_numbers` has a sample for each
    choice of the numbers, or is None if there were too many.
    """

    required: tuple[str, ...]
    described: Mapping[str, str]  # what each path in the arguments holds
    sample: Sample
    by_numbers: dict[tuple[float, ...], Sample] | None = field(default_factory=dict)


class Calls:
    """The calls of the part at `path`, in groups, with `size` random ones kept of each."""

    def __init__(self, path: str, function: Callable[..., Any], size: int):
        self.path, self._function, self._size = path, function, size
        self._defaults = {
            name: constant(parameter.default)
            for name, parameter in parameters_of(function).items()
            if parameter.default is not parameter.empty
        }
        self.groups: dict[str, Group] = {}

    def add(self, inputs: Inputs) -> Call | None:
        """Take note of a call that is about to be made, and return its copy if one is kept."""
        flattener, arguments = Flattener(results=False), named_arguments(self._function, inputs)
        described: dict[str, str] = {}
        numbers: dict[str, float] = {}
        required = [name for name in sorted(arguments) if not self._is_default(name, arguments)]
        for name in required:
            _describe(flattener.add(arguments[name], (name,)), name, described, numbers)
        tensors = {".".join(path): tensor for path, tensor in sorted(flattener.leaves, key=_path)}
        described |= {path: f"a {t.dim()}-D tensor of {t.dtype}" for path, t in tensors.items()}
        if (key := json.dumps(described, sort_keys=True)) not in self.groups:
            self.groups[key] = Group(tuple(required), described, Sample(self._size))
            self.refuse_too_many(len(self.groups))
        group, values = self.groups[key], tuple(numbers[path] for path in sorted(numbers))
        sizes = (*(size for tensor in tensors.values() for size in tensor.shape), *values)
        elements = sum(math.prod(tensor.shape) for tensor in tensors.values())
        copy = functools.cache(lambda: Call(copy_of(inputs), sizes, numbers, elements))
        group.sample.offer(sizes, elements, copy)
        if group.by_numbers is not None:
            group.by_numbers.setdefault(values, Sample(self._size)).offer(sizes, elements, copy)
            group.by_numbers = group.by_numbers if len(group.by_numbers) <= MOST_VALUES else None
        return copy() if copy.cache_info().currsize else None

    def refuse_too_many(self, variants: int) -> None:
        if variants > MOST_VARIANTS:
            names = differences([group.described for group in self.groups.values()])
            raise ExportError(
                f"The calls of the part {self.path} need more than {MOST_VARIANTS} variants, as "
                f"they differ in {', '.join(names[:4]) or 'Python numbers'}, and a file has only "
                "tensors as inputs. Pass a tensor there, or name in parts= the modules that it "
                "calls."
            )

    def _is_default(self, name: str, arguments: Mapping[str, Any]) -> bool:
        value = arguments[name]
        if name not in self._defaults or tensors_in(value):
            return False
        return json.dumps(constant(value)) == json.dumps(self._defaults[name])


def differences(described: list[Mapping[str, str]]) -> list[str]:
    """Return the outermost paths at which some of these descriptions differ."""
    paths = dict.fromkeys(path for each in described for path in each)
    differing = [path for path in paths if len({each.get(path) for each in described}) > 1]
    return [p for p in differing if not any(p.startswith(f"{other}.") for other in differing)]


def named_arguments(function: Callable[..., Any], inputs: Inputs) -> dict[str, Any]:
    """Return a call's arguments under the names that its file's signature has for them."""
    names = positional_names(function, len(inputs.args))
    return {**dict(zip(names, inputs.args, strict=False)), **inputs.kwargs}


def copy_of(inputs: Inputs) -> Inputs:
    """Copy arguments with their tensors, which become ordinary ones even under inference mode."""
    with torch.inference_mode(False):
        tensors = tensors_in((inputs.args, inputs.kwargs))
        return replace_tensors(inputs, [tensor.detach().clone() for tensor in tensors])


def _path(leaf: tuple[tuple[str, ...], Any]) -> tuple[str, ...]:
    return leaf[0]


def _describe(layout: Layout, path: str, into: dict[str, str], numbers: dict[str, float]) -> None:
    if type(layout.get("constant")) in (int, float):
        into[path], numbers[path] = f"{type(layout['constant']).__name__}", layout["constant"]
    elif "constant" in layout or "repr" in layout:
        into[path] = layout.get("repr") or repr(layout["constant"])
    elif "tensor" not in layout:
        into[path] = f"a {layout.get('type') or next(iter(layout))}"
        for key, item in parts(layout).items():
            _describe(item, f"{path}.{key}", into, numbers)
