"""A value whose form depends on the path, such as None or a tuple of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.capture.control_flow.runtime.conditions import Truth, truth
from mmrewrite.capture.control_flow.runtime.values import UNSET

Option = tuple[Truth, Any]


@dataclass(frozen=True, eq=False)
class Variant:
    """Is the value of whichever of `options` has a condition that holds. `node` has its line.

    The model's code never sees one: `splitting` puts each value in its place in turn.
    """

    options: Sequence[Option]
    node: Node

    def with_options(self, options: Sequence[Option]) -> Any:
        """Return a `Variant` of `options`, or the value itself if there is only one."""
        return Variant(options, self.node) if len(options) > 1 else options[0][1]

    def narrowed(self) -> Any:
        """Return this without the options that the sizes rule out here."""
        kept = [
            (test, value)
            for test, value in self.options
            if isinstance(test, torch.Tensor) or truth(test) is not False
        ]
        return self if len(kept) in (0, len(self.options)) else self.with_options(kept)


def options_of(value: Any) -> Sequence[Option]:
    """Return the options of a `Variant`. Any other value is its own only option."""
    if isinstance(value, Variant):
        return value.options
    return [] if value is UNSET else [(True, value)]
