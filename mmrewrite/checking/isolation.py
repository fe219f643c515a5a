"""Test a piece of the model alone: a rule against its target, or an operator's translation.

Edge values at the model's inputs are ordinary again a few layers in. A piece alone gets them
directly, at the shapes that it saw, and costs little however large the model is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmrewrite.capture.locations import Line
from mmrewrite.checking.edge_values import LARGE_INTEGERS, STYLES, Style, styles_for
from mmrewrite.checking.judge import Judge
from mmrewrite.checking.reference import Outcome, Tensors
from mmrewrite.checking.value_probes import styled

SUSPECTS = 2  # for one piece


class Reached(BaseException):
    """Ends a run of the model at the piece, with the piece's operands as its argument."""


@dataclass
class Piece:
    """`judge` holds the original. `operands` are the tensors that follow the model's inputs.

    `reach(inputs)` runs the model with autograd until it raises `Reached`.
    """

    name: str
    line: Line | None
    judge: Judge
    operands: Tensors
    reach: Callable[[Tensors], object]


@dataclass
class Suspect:
    """Operands on which a piece is wrong. Those in `changed` are in `style`."""

    piece: Piece
    style: Style
    operands: Tensors
    changed: Sequence[int]
    problem: str

    def __str__(self) -> str:
        where = f" ({self.piece.line})" if self.piece.line else ""
        return f"Tested alone on {self.style.name}, {self.piece.name}{where} {self.problem}."


# Runs each piece on its operands, or skips it for None. Text stands for an error.
RunPieces = Callable[[Sequence[Tensors | None]], Sequence[Tensors | str | None]]


def suspects_among(
    pieces: Sequence[Piece], run: RunPieces, styles: Sequence[Style] = (), integer_bits: int = 64
) -> list[Suspect]:
    """Try the usual edge values, and further `styles`."""
    found: list[list[Suspect]] = [[] for _ in pieces]
    large = [style for bits, style in LARGE_INTEGERS.items() if bits < integer_bits]
    trials = [
        _trials(p, [*STYLES, *styles], large, seen) for p, seen in zip(pieces, found, strict=True)
    ]
    for turn in itertools.zip_longest(*trials):
        results = run([trial and trial[2] for trial in turn])
        for piece, trial, actual, seen in zip(pieces, turn, results, found, strict=True):
            if trial is None or actual is None:
                continue
            style, changed, operands, expected = trial
            if isinstance(actual, str):
                problem: str | None = f"fails ({actual})"
            else:
                problem = piece.judge(operands, expected, actual).problem
                problem = problem and f"is wrong: its {problem}"
            if problem and not piece.judge.reference.why_undefined(operands):
                seen.append(Suspect(piece, style, operands, changed, problem))
    return [suspect for seen in found for suspect in seen]


def _trials(
    piece: Piece, styles: Sequence[Style], large: Sequence[Style], found: list[Suspect]
) -> Iterator[tuple[Style, Sequence[int], Tensors, Outcome]]:
    """Yield the operands that the original accepts, until enough of them were found wrong."""
    reference, usual = piece.judge.reference, piece.operands
    generator, everything = torch.Generator().manual_seed(0), range(len(usual))
    plan = [(style, everything) for style in styles]
    for number, operand in enumerate(usual):
        own = styles_for(operand, reference.constants.get(number, {}))
        plan += [(style, range(number, number + 1)) for style in own]
    for style, inputs in [*plan, *((style, everything) for style in large)]:
        for changed, operands in styled(style, usual, usual, inputs, generator):
            if len(found) >= SUSPECTS:
                return
            outcome = reference.attempt(operands, piece.judge.first, through=reference.guard())
            if isinstance(outcome, Outcome):
                yield style, changed, operands, outcome
            elif style in large and outcome.startswith("it was stopped"):
                return


def kind_of(value: Any) -> Hashable:
    """What makes one call of a piece differ from another, apart from sizes and values."""
    if torch.is_tensor(value):
        return value.dtype, value.dim()
    if isinstance(value, (list, tuple)):
        return tuple(map(kind_of, value))
    if isinstance(value, dict):
        return tuple((str(key), kind_of(item)) for key, item in value.items())
    is_plain = value is None or isinstance(value, (int, float, str, torch.dtype))
    return value if is_plain else type(value).__qualname__
