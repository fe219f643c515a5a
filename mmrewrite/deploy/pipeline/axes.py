"""Work out a variant's dynamic axes from its recorded calls, and from what the user declared."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from mmrewrite.capture.sizes.resizing import resized_along
from mmrewrite.comparison import identical
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Signature

HEADROOM = 4

Tensors = Sequence[torch.Tensor]
Place = tuple[int, int]  # an input's number, and one of its axes
# Runs the part in PyTorch on flat inputs. Returns its outputs, or None if it rejects them.
Attempt = Callable[[Tensors], Tensors | None]


@dataclass(frozen=True)
class FoundAxes:
    """`by_input` is as `dynamic_axes` takes it. `reasons` says why each axis is dynamic."""

    by_input: Mapping[str, Mapping[int, Axis]]
    reasons: Mapping[str, str]


def varying(calls: Sequence[Tensors]) -> dict[tuple[int, ...], list[Place]]:
    """Group the axes that varied by their sizes in `calls`."""
    found = collections.defaultdict(list)
    for number, tensors in enumerate(zip(*calls, strict=True)):
        for dim, seen in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True)):
            if len(set(seen)) > 1:
                found[seen].append((number, dim))
    return found


def find_axes(
    declared: Signature, calls: Sequence[Tensors], attempt: Attempt, bounded: bool
) -> FoundAxes:
    """`declared` has the user's axes, and `calls` the flat inputs, those of the example first.

    Sizes that were always equal are one axis, unless the model shows them to be independent. If the
    backend needs `bounded` axes, one that the user didn't name may grow `HEADROOM` times.
    """
    specs = declared.inputs
    axes: dict[Place, Axis] = {
        (number, dim): declared.axes[size]
        for number, spec in enumerate(specs)
        for dim, size in enumerate(spec.shape)
        if isinstance(size, str)
    }
    reasons = dict.fromkeys(declared.axes, "named in dynamic_axes")
    for seen, equal in varying(calls).items():
        for places in _independent(equal, seen, [spec.name for spec in specs], calls[0], attempt):
            number, dim = places[0]
            axis = next((axes[place] for place in places if place in axes), None)
            bounds = 0 if 0 in seen else None, HEADROOM * max(seen) if bounded else None
            axis = axis or Axis(_name(specs[number].name, dim, reasons), *bounds)
            axes = {**dict.fromkeys(places, axis), **axes}
            sizes = ", ".join(map(str, sorted(set(seen))[:6]))
            reasons[axis.name] = f"recorded at {sizes}{', ...' if len(set(seen)) > 6 else ''}"
    by_input: dict[str, dict[int, Axis]] = {}
    for (number, dim), axis in sorted(axes.items()):
        by_input.setdefault(specs[number].name, {})[dim] = axis
    return FoundAxes(by_input, reasons)


def _name(tensor: str, dim: int, taken: Mapping[str, Any]) -> str:
    """Name an axis after the end of its input's name, or after all of it if that is taken."""
    end = next((step for step in reversed(tensor.split(".")) if not step.isdigit()), tensor)
    short, full = (f"{name}_axis_{dim}" for name in (end, tensor))
    name = short if short not in taken else full.replace(".", "_")
    while name in taken:
        name += "_"
    return name


def _independent(
    places: list[Place],
    seen: Sequence[int],
    names: Sequence[str],
    example: Tensors,
    attempt: Attempt,
) -> list[list[Place]]:
    """Split axes that were equal, as an image's height and width may be by chance."""
    size = seen[0]
    larger = size + min(abs(other - size) for other in seen if other != size)  # keeps to a stride
    if not any(dim for _, dim in places):  # a `view(batch, -1)` takes any batch that divides
        larger = int(sympy.nextprime(max(size, 6)))
    subsets = [subset for subset in _subsets(places, names) if len(subset) < len(places)]
    if size < 2 or not subsets or (usual := attempt(example)) is None:
        return [places]

    def matters(subset: Sequence[Place]) -> bool:
        """A model may accept a longer mask, and ignore the rest of it."""
        tensors = list(example)
        for number, dim in subset:
            tensors[number] = resized_along(tensors[number], dim, larger)
        outputs = attempt(tensors)
        return outputs is not None and not all(map(identical, usual, outputs))

    for subset in subsets:
        rest = [place for place in places if place not in subset]
        if matters(subset) and matters(rest):
            halves = (_independent(half, seen, names, example, attempt) for half in (subset, rest))
            return [group for half in halves for group in half]
    return [places]


def _subsets(places: Sequence[Place], names: Sequence[str]) -> Iterator[list[Place]]:
    """Yield the axes that might move alone: the first of each tensor, or one input's."""
    by_tensor, by_argument = collections.defaultdict(list), collections.defaultdict(list)
    for place in places:
        by_tensor[place[0]].append(place)
        by_argument[names[place[0]].partition(".")[0]].append(place)
    yield [first for first, *_ in by_tensor.values()]
    yield from by_argument.values()
    # An argument's own items, but not the many tensors deep in a cache.
    yield from (own for n, own in list(by_tensor.items())[:8] if names[n].count(".") == 1)
