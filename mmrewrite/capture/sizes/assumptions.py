"""A capture's guards on sizes. Conversion drops these, so the check tests them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mmrewrite.capture.locations import Line
from mmrewrite.runtime.signature import Sizes


@dataclass(frozen=True, eq=False)
class Assumption:
    """A condition on dynamic axes, such as `height % 7 == 0`, and the line that brought it in."""

    text: str
    axes: tuple[str, ...]
    holds: Callable[[Sizes], bool]
    line: Line | None = None
    is_branch: bool = False  # the model's own code asked, not an operator's shape function

    def __str__(self) -> str:
        return f"{self.text}, at {self.line}" if self.line else self.text
