"""Go on past a test of the data with a guess, so that one attempt finds many graph breaks.

The program of such an attempt is never used.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from mmrewrite.capture.control_flow import graph_breaks
from mmrewrite.capture.control_flow.graph_breaks import GraphBreak
from mmrewrite.capture.control_flow.subgraphs import size_facts
from mmrewrite.capture.locations import Line, current_line
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.torch_compat.patches import TorchPatch

_MOST_GUESSES = 32  # at one line, which may be the test of a loop
_SOME = 8  # stands for a size that follows the data


class BreaksFound(Exception):
    """An attempt went past tests of the data at `lines`, whose functions are now converted."""

    def __init__(self, lines: list[Line]):
        super().__init__(f"{len(lines)} line{'s' * (len(lines) != 1)} with a test of the data")
        self.lines = lines


class Lookahead:
    """Guesses in one attempt. At a location in `seen`, torch's error is left to be raised."""

    def __init__(self, seen: frozenset[tuple[str, int]]):
        self._seen = seen
        self._counts = Counter[tuple[str, int]]()
        self.breaks: dict[tuple[str, int], GraphBreak] = {}
        self.lines: list[Line] = []

    def _guessing(self, origin: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """Wrap `__bool__` of a tensor or a symbolic bool."""

        def __bool__(value: Any) -> bool:
            try:
                return origin(value)
            except Exception as error:
                is_break = size_facts.needs_data(error) and graph_breaks.is_truth_test()
                stop = graph_breaks.current_break() if is_break else None
                if stop is None or not self._may_guess(stop):
                    raise
            return _guess(value, self._counts[stop.location])

        return __bool__

    def _may_guess(self, stop: GraphBreak) -> bool:
        if stop.location in self._seen or self._counts[stop.location] >= _MOST_GUESSES:
            return False
        if stop.location not in self.breaks:
            self.breaks[stop.location] = stop
            self.lines += filter(None, [current_line()])
        self._counts[stop.location] += 1
        return True

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the call of the model. After a guess, torch does no more work on the program."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as undo:  # only now, or it would take the place of a capture rule
                apply_patch(undo, TorchPatch.LOOKAHEAD, self._guessing)
                outputs = forward(*args, **kwargs)
            if self.breaks:
                raise BreaksFound(self.lines)
            return outputs

        return run


def _guess(value: Any, count: int) -> bool:
    """A size is taken to be neither 0 nor 1. Otherwise the answers alternate, which ends a loop."""
    if isinstance(value, torch.SymBool):
        test = size_facts.expr_of(value)
        return bool(size_facts.formula(test)(dict.fromkeys(test.free_symbols, _SOME)))
    return count % 2 == 0
