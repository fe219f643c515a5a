"""Dynamic axes: the sizes of inputs that may vary, and the range over which they do."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mmrewrite.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class Axis:
    """A dynamic axis, with the sizes that it may take. By default that is any size from 1 up."""

    name: str
    min: int | None = None
    max: int | None = None
    multiple_of: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ConfigError(f"An axis is named by a string, not {self.name!r}.")
        for key, least in (("min", 0), ("max", 1), ("multiple_of", 1)):
            value = getattr(self, key)
            if value is not None and (type(value) is not int or value < least):
                raise ConfigError(
                    f"{key} of the axis {self.name!r} must be a whole number from {least} up, "
                    f"not {value!r}."
                )
        if self.max is not None and self.smallest > self.max:
            raise ConfigError(f"{self} allows no size at all. Widen its range.")

    @property
    def step(self) -> int:
        """The distance between two allowed sizes."""
        return self.multiple_of or 1

    @property
    def smallest(self) -> int:
        """The least allowed size."""
        return -(-(1 if self.min is None else self.min) // self.step) * self.step

    @property
    def largest(self) -> int | None:
        """The greatest allowed size, or None if there is no limit."""
        return None if self.max is None else self.max // self.step * self.step

    def allows(self, size: int) -> bool:
        """Say whether the axis may have this size."""
        return self.smallest <= size <= (self.max or size) and size % self.step == 0

    def nearest(self, size: int) -> int:
        """Return the first allowed size from `size` up, or else the largest."""
        size = max(-(-size // self.step) * self.step, self.smallest)
        return size if self.largest is None else min(size, self.largest)

    def narrowed(self, other: Axis) -> Axis:
        """Return the axis that keeps to the bounds of both."""
        step = math.lcm(self.step, other.step)
        return Axis(
            self.name,
            max((n for n in (self.min, other.min) if n is not None), default=None),
            min((n for n in (self.max, other.max) if n is not None), default=None),
            step if step > 1 else None,
        )

    def bounds(self) -> dict[str, int]:
        """Return those of `min`, `max` and `multiple_of` that are set."""
        return {key: value for key, value in vars(self).items() if type(value) is int}

    def __repr__(self) -> str:
        bounds = "".join(f", {key}={value}" for key, value in self.bounds().items())
        return f"Axis({self.name!r}{bounds})"


def terms_of(name: str) -> list[str]:
    """Return the axes of which an axis such as "past + sequence" is the sum."""
    return [term.strip() for term in name.split("+")]


def size_of(name: str, sizes: Mapping[str, Any]) -> Any:
    """Return the size of an axis, or of a sum of axes."""
    if name in sizes:
        return sizes[name]
    first, *others = (sizes[term] for term in terms_of(name))
    return sum(others, first)


def read_axes(given: Any, shape: Sequence[int], where: str) -> dict[int, Axis]:
    """Read one input's `{axis: name}`, in which an axis may count from the end."""
    if isinstance(given, (list, tuple)) and all(type(item) is int for item in given):
        given = {number: f"{where}_axis_{number % max(len(shape), 1)}" for number in given}
    if not isinstance(given, Mapping):
        raise ConfigError(f"dynamic_axes needs {{axis: name}} or None for {where}, not {given!r}.")
    axes = {}
    for number, axis in given.items():
        if type(number) is not int or not -len(shape) <= number < len(shape):
            raise ConfigError(
                f"dynamic_axes names axis {number!r} of {where}, which has {len(shape)} axes. "
                "Axes are counted from 0."
            )
        axes[number % len(shape)] = _as_axis(axis)
    return axes


def _as_axis(given: Any) -> Axis:
    if not isinstance(given, Mapping):
        return given if isinstance(given, Axis) else Axis(given)
    keys = [field.name for field in fields(Axis)]
    for key in given:
        if key not in keys:
            raise ConfigError(f"An axis has no key {key!r}.{did_you_mean(key, keys)}")
    values: dict[str, Any] = {"name": None, **given}
    return Axis(**values)
