"""The values that real data holds and an example rarely does: zeros, ties, padding, extremes.

Unlike those of values.py they leave the example's range. They keep only what an operator may
take for granted without testing it: order, symmetry, triangles and the corners of boxes. One style
drops those too, for inputs that reach no such operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from mmrewrite.capture.signature import is_integer
from mmrewrite.checking.dictionary import Uses
from mmrewrite.checking.values import has_structure, is_mask, is_sorted, widened, with_structure
from mmrewrite.runtime.signature import ValueRange

CONSTANTS = 12  # of each input's, those that the model meets first

_FILL = 1e30
_PERIOD = 2**16 + 1  # random numbers repeat after this many, a prime, as drawing them is slow


@dataclass
class Draw:
    """`x` has ordinary values, as int64 or as floats of at least 32 bits."""

    x: torch.Tensor
    dtype: torch.dtype
    generator: torch.Generator

    def uniform(self) -> torch.Tensor:
        return self._drawn(torch.rand)

    def normal(self) -> torch.Tensor:
        return self._drawn(torch.randn)

    def between(self, low: int, high: int) -> torch.Tensor:
        return self._drawn(functools.partial(torch.randint, low, high + 1))

    def _drawn(self, draw: Callable[..., torch.Tensor]) -> torch.Tensor:
        count = self.x.numel()
        numbers = draw((min(count, _PERIOD),), generator=self.generator)
        return numbers.repeat(-(-count // _PERIOD))[:count].view(self.x.shape)

    def among(self, values: torch.Tensor) -> torch.Tensor:
        return values[self.between(0, len(values) - 1)]

    def padded(self, value: float) -> torch.Tensor:
        """`x` with `value` in the last third of each axis, so in whole rows and columns."""
        x = self.x.clone()
        for axis, size in enumerate(x.shape):
            x.narrow(axis, size - (size + 1) // 3, (size + 1) // 3).fill_(value)
        return x

    def holding(self, value: float) -> torch.Tensor:
        """`x` with `value` in whole rows and columns, and here and there in the others."""
        x = self.padded(value).masked_fill_(self.uniform() < 0.25, value)
        x.view(-1)[-1] = value
        return x


Make = Callable[[Draw], torch.Tensor | None]


@dataclass(frozen=True)
class Style:
    """How to make such values for each kind of input. A mask is made of 0 and 1."""

    name: str
    floats: Make | None = None
    integers: Make | None = None
    masks: Make | None = None
    keeps_structure: bool = True

    def __call__(
        self, tensor: torch.Tensor, example: torch.Tensor, generator: torch.Generator
    ) -> torch.Tensor | None:
        """Return values like `tensor` in shape and dtype, or None if this style has none for it."""
        if not tensor.numel() or tensor.layout is not torch.strided:
            return None
        given, seen = tensor.cpu().contiguous(), (example if example.numel() else tensor).cpu()
        if given.is_complex():
            given, seen = (torch.view_as_real(t.resolve_conj()) for t in (given, seen))
            parts = self(given, seen, generator)
            return None if parts is None else torch.view_as_complex(parts).to(tensor.device)
        made = self._made(given, seen, generator)
        return None if made is None else made.to(tensor.device, tensor.dtype).contiguous()

    def _made(
        self, given: torch.Tensor, seen: torch.Tensor, generator: torch.Generator
    ) -> torch.Tensor | None:
        def draw(make: Make | None, x: torch.Tensor) -> torch.Tensor | None:
            return make(Draw(x, given.dtype, generator)) if make else None

        if given.is_floating_point() and _is_additive_mask(seen):
            kept = draw(self.masks, (given == 0).long())
            return None if kept is None else torch.where(kept == 0, seen.min(), 0)
        if is_mask(seen) and (given.dtype is torch.bool or given.numel() > 1):
            return draw(self.masks, given.long())
        if not is_integer(given.dtype):
            if self.floats is None:
                return None
            made = draw(self.floats, widened(given).nan_to_num(0, 0, 0))
            if made is None or not self.keeps_structure:
                return made
            return with_structure(widened(made), widened(seen))
        made = draw(self.integers, given.long())
        if made is None:
            return None
        if self.keeps_structure and seen.dim() and seen.shape[-1] > 2 and is_sorted(seen.long()):
            made = made.sort(-1).values
        kind = torch.iinfo(given.dtype)
        return made.clamp(kind.min, min(kind.max, 2**63 - 1))


def _is_additive_mask(seen: torch.Tensor) -> bool:
    return float(widened(seen).min()) < -_FILL and not bool(seen[widened(seen) >= -_FILL].any())


def _alike(name: str, make: Make, masks: bool = True) -> Style:
    return Style(name, make, make, make if masks else None)


def _constant_rows(draw: Draw) -> torch.Tensor:
    return draw.x[..., :1].expand(draw.x.shape) if draw.x.dim() else draw.x


def _unordered(draw: Draw) -> torch.Tensor:
    """The example's own values, some twice, and with its two ends swapped."""
    x = draw.among(draw.x.flatten())
    x.view(-1)[[0, -1]] = draw.x.flatten()[[-1, 0]]
    return x


def _negative_integers(draw: Draw) -> torch.Tensor:
    """They stay valid as indices from the end."""
    return torch.where((draw.uniform() < 0.75) | (draw.x.numel() < 4), -1 - draw.x.abs(), draw.x)


def _large_integers(bits: int) -> Make:
    def make(draw: Draw) -> torch.Tensor | None:
        fits = torch.iinfo(draw.dtype).max >= 2**bits - 1
        return draw.between(2 ** (bits - 2), 2**bits - 1) if fits else None

    return make


def _timestamps(draw: Draw) -> torch.Tensor | None:
    return draw.x + 1.7e9 if draw.dtype is torch.float64 else None


def _not_finite(draw: Draw) -> torch.Tensor:
    x = draw.x.clone()
    for place, value in ((x.numel() // 2, torch.inf), (-1, -torch.inf), (0, torch.nan)):
        x.view(-1)[place] = value
    return x


TIES = Style(
    "ties",
    lambda d: d.between(-5, 5) / 2,
    lambda d: d.among(d.x.flatten()[[0, -1]]),
    lambda d: d.between(0, 1),
)
STYLES = (
    _alike("zeros", lambda d: d.x * 0),
    _alike("zero padding", lambda d: d.padded(0)),
    _alike("ones", lambda d: d.x * 0 + 1),
    _alike("constant rows", _constant_rows),
    TIES,
    Style("negative values", lambda d: -d.x.abs() - d.uniform(), _negative_integers),
    Style("tiny values", lambda d: d.normal() * 1e-4),
    Style("pixel values", lambda d: d.between(0, 255), lambda d: d.between(0, 255)),
    Style("large values of both signs", lambda d: d.normal() * 100, lambda d: d.between(-999, 999)),
    Style("timestamps", _timestamps),
)
# Past what float16, float32, int32 and float64 hold. A model that rejects one is spared the rest.
LARGE_INTEGERS = {
    bits: Style(f"integers of {bits} bits", integers=_large_integers(bits))
    for bits in (15, 27, 42, 56)
}
# Only a rule alone gets these, as no runtime's own kernels hold up to all of them.
EXTREMES = (
    Style("vanishing values", lambda d: d.normal() * 1e-8),
    Style("huge values", lambda d: d.normal() * 1e5),
    Style("very negative values", lambda d: -200 - 100 * d.uniform()),
    Style("values far from zero", lambda d: d.normal() + 3000),
)
_UNORDERED = Style("values in no order", _unordered, _unordered, keeps_structure=False)
NOT_FINITE = Style("NaN and infinities", _not_finite)


def large_integers(integer_bits: int) -> list[Style]:
    """Return the styles of large integers that fit a backend's integers of this width."""
    return [style for bits, style in LARGE_INTEGERS.items() if bits < integer_bits]


def styles_for(
    example: torch.Tensor, uses: Uses, bounds: ValueRange = (None, None)
) -> Iterator[Style]:
    """The styles for one input alone: its constants, its declared bounds, other single numbers."""
    whole, constants = is_integer(example.dtype), uses.constants
    if example.dtype is torch.bool or not example.numel():
        return
    if not uses.is_trusted and has_structure(example):
        yield _UNORDERED
    # What a mask meets as a float is a threshold on the values that it masks.
    only_exact = is_mask(example) and example.numel() > 1
    found = [c for c, met_integer in constants.items() if met_integer or not only_exact]
    found.sort(key=lambda constant: constants[constant] != whole)  # its own kind first
    found = list(dict.fromkeys(int(c) if whole else float(c) for c in found))[:CONSTANTS]
    values = [*found, *(bound for bound in bounds if bound is not None)]
    if whole and example.numel() == 1:
        own = int(example)
        values += [
            2,
            3,
            -1,
            own - 1,
            own + 1,
            2 * own + 1,
            *(c + d for c in found for d in (-1, 1)),
        ]
    for value in dict.fromkeys(values):
        if abs(value) < 2**62:
            yield _style_holding(value)
    if found and not only_exact:
        yield _alike("values beside the model's constants", _beside(found, whole), masks=False)
    if None not in bounds:
        yield _alike("values across the declared range", _across(*bounds, whole), masks=False)


def _style_holding(value: float) -> Style:
    return _alike(f"the value {value}", lambda draw: draw.holding(value))


def _beside(constants: list[float], whole: bool) -> Make:
    steps = [(c, 1 if whole else max(abs(c) / 50, 1e-6)) for c in constants if abs(c) < 2**62]
    values = [sign * c + side * step for c, step in steps for side in (-1, 1) for sign in (1, -1)]
    values = values[::2] if whole else values
    return lambda draw: draw.among(torch.tensor(values or [0], dtype=draw.x.dtype))


def _across(low: float | None, high: float | None, whole: bool) -> Make:
    assert low is not None and high is not None
    if whole:
        return lambda draw: draw.between(int(max(low, -(2**62))), int(min(high, 2**62 - 1)))
    return lambda draw: low + (high - low) * draw.uniform().double()
