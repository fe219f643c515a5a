"""Make inputs of other sizes where the values of one input must agree with the size of another.

Cutting or repeating an axis breaks such a link, and the model then rejects the probe. Two kinds
are looked for in the example, and each counts only if the model rejects an input that breaks it:

- a packed axis, whose size is the sum of some lengths, or of the products of the rows of a grid;
- a placeholder token, which prompts must hold once for each piece of their images or sounds.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from mmrewrite.capture.signature import is_integer
from mmrewrite.capture.sizes.resizing import resized, resized_along
from mmrewrite.checking.reference import Tensors
from mmrewrite.runtime.signature import Signature, Sizes

Accepts = Callable[[Tensors], bool]

_CANDIDATES = 2  # of a prompt's most frequent tokens; the other may be padding
_MOST_ITEMS = 2**14  # images or sequences that a probe is laid out for


@dataclass(frozen=True)
class Packing:
    """The input at `number` has a row for each item, and their products add up to `axis`."""

    number: int
    axis: str


@dataclass(frozen=True)
class Placeholder:
    """The input at `number` holds `token` in proportion to the elements of the one at `source`."""

    number: int
    token: int
    source: int


@dataclass(frozen=True)
class _Layout:
    """What a probe will be: its sizes, the packing's rows, and each prompt's runs of the token."""

    sizes: Sizes
    grid: torch.Tensor | None
    runs: list[list[int]]


class LinkedInputs:
    """The links among the `example`'s inputs. `accepts` says whether the model takes an input."""

    def __init__(self, signature: Signature, example: Tensors, accepts: Accepts):
        self._signature, self._example, self._accepts = signature, example, accepts
        self._sizes = signature.sizes_of(example)
        self._packing = next(self._packings(), None)
        self._placeholder = next(self._placeholders(), None)

    def sizes_near(self, sizes: Sizes) -> Sizes:
        """Return the sizes of `inputs_near(sizes)`, or `sizes` if there are no such inputs."""
        layout = self._layout(sizes)
        return layout.sizes if layout else sizes

    def inputs_near(self, sizes: Sizes) -> list[torch.Tensor] | None:
        """Return inputs that keep the links, or None if there is no link or no room for them.

        A packed axis may differ from `sizes`, and prompts may be longer.
        """
        if not (layout := self._layout(sizes)):
            return None
        tensors = resized(self._signature, self._example, layout.sizes)
        if self._packing and layout.grid is not None:
            tensors[self._packing.number] = layout.grid
        if self._placeholder:
            specs = self._signature.inputs
            prompts = specs[self._placeholder.number]
            row, before, after = self._template(self._placeholder)
            length = prompts.shape_at(layout.sizes)[1]
            columns = torch.tensor([_columns(runs, before, after, length) for runs in layout.runs])
            for number, spec in enumerate(specs):
                if spec.shape[:2] == prompts.shape:  # its mask and token types go with it
                    tensors[number] = self._example[number][row][columns]
        return tensors

    def _integers(self, *ranks: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the integer inputs of these ranks that are no masks, each with its number."""
        for number, tensor in enumerate(self._example):
            if is_integer(tensor.dtype) and tensor.ndim in ranks and (tensor.long() > 1).any():
                yield number, tensor.long()

    def _rejects(self, number: int, tensor: torch.Tensor) -> bool:
        tensors = list(self._example)
        tensors[number] = tensor.to(tensors[number].dtype)
        return not self._accepts(tensors)

    def _packings(self) -> Iterator[Packing]:
        for number, tensor in self._integers(1, 2):
            own, total = self._signature.inputs[number].shape, int(_products(tensor).sum())
            axes = [name for name, size in self._sizes.items() if size == total and name not in own]
            if axes and bool((tensor > 0).all()) and self._rejects(number, tensor * 2):
                yield Packing(number, axes[0])

    def _placeholders(self) -> Iterator[Placeholder]:
        specs = self._signature.inputs
        for number, prompts in self._integers(2) if self._sizes else ():
            sources = [
                n
                for n, tensor in enumerate(self._example)
                if tensor.is_floating_point()
                and tensor.numel()
                and specs[n].shape[:2] != specs[number].shape
            ]
            tokens, counts = prompts.unique(return_counts=True)
            is_grid = self._packing and self._packing.number == number
            if is_grid or not sources or len(tokens) < 2:
                continue
            source = max(sources, key=lambda n: self._example[n].numel())
            order = counts.argsort(descending=True, stable=True)
            for place in order[:_CANDIDATES].tolist():
                token, other = int(tokens[place]), int(tokens[order[-1]])
                without = prompts.masked_fill(prompts == token, other)
                if counts[place] > 1 and token != other and self._rejects(number, without):
                    yield Placeholder(number, token, source)

    def _layout(self, sizes: Sizes) -> _Layout | None:
        sizes, grid, runs = dict(sizes), None, list[list[int]]()
        if not (self._packing or self._placeholder):
            return None
        if packing := self._packing:
            items = self._signature.inputs[packing.number].shape_at(sizes)[0]
            if not 0 < items <= _MOST_ITEMS:
                return None
            grid = _other_grid(self._example[packing.number], items, sizes[packing.axis])
            sizes[packing.axis] = int(_products(grid).sum())
        if link := self._placeholder:
            spec = self._signature.inputs[link.number]
            (batch, length), counts = spec.shape_at(sizes), self._run_lengths(link, sizes, grid)
            if not counts or not 0 < batch <= _MOST_ITEMS:
                return None
            cuts = [-(-row * len(counts) // batch) for row in range(batch + 1)]
            runs = [counts[start:end] for start, end in itertools.pairwise(cuts)]
            needed = len(self._template(link)[1]) + max(sum(row) + len(row) for row in runs)
            if needed > length:
                if not isinstance(name := spec.shape[1], str):
                    return None
                axis = self._signature.axes[name]
                sizes[name] = needed + -needed % axis.step
        return _Layout(sizes, grid, runs) if self._signature.allows(sizes) else None

    def _run_lengths(self, link: Placeholder, sizes: Sizes, grid: torch.Tensor | None) -> list[int]:
        """How many tokens each image takes, or nothing if that comes to no whole number."""
        held = self._example[link.number] == link.token
        source, elements = self._signature.inputs[link.source], self._example[link.source].numel()
        total, rest = divmod(int(held.sum()) * math.prod(source.shape_at(sizes)), elements)
        if grid is not None:
            weights = _products(grid).tolist()
        else:
            runs = int(held[:, 0].sum() + (held[:, 1:] & ~held[:, :-1]).sum())
            weights = [1] * min(max(runs * total // int(held.sum()), 1), _MOST_ITEMS)
        whole = sum(weights)
        counts = [total * weight // whole for weight in weights]
        return counts if not rest and sum(counts) == total else []

    def _template(self, link: Placeholder) -> tuple[int, list[int], list[int]]:
        """A prompt of the example, its columns up to the first token, and those after the last."""
        held = self._example[link.number] == link.token
        row = int(held.any(1).nonzero()[0])
        columns = held[row].nonzero().flatten().tolist()
        after = range(columns[-1] + 1, held.shape[1]) or range(1)
        return row, list(range(columns[0])), list(after)


def _products(grid: torch.Tensor) -> torch.Tensor:
    return grid.prod(1) if grid.ndim > 1 else grid


def _other_grid(example: torch.Tensor, items: int, total: int) -> torch.Tensor:
    """Draw `items` rows whose products add up to about `total`, the same ones at every call.

    An entry of 1 stays, and the others remain multiples of their common divisor in the example.
    """
    rows = resized_along(example, 0, items).reshape(items, -1).tolist()
    step = math.gcd(*(n for row in rows for n in row if n > 1))
    chooser, scale = random.Random(f"{items} {total}"), total / sum(map(math.prod, rows))
    for row in rows:
        free = [place for place, n in enumerate(row) if n > 1]
        for place in free:
            size = row[place] * scale ** (1 / len(free)) * chooser.uniform(0.6, 1.4)
            row[place] = max(round(size / step), 1) * step
    return example.new_tensor(rows).reshape(items, *example.shape[1:])


def _columns(runs: list[int], before: list[int], after: list[int], length: int) -> list[int]:
    """Lay a prompt out from the template's columns: text, each run and a word, and more text."""
    columns = list(before)
    for count in runs:
        columns += [len(before)] * count + after[:1]
    return columns + [after[n % len(after)] for n in range(length - len(columns))]
