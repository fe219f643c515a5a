"""Test a piece of the model alone: a rule against its target, or an operator's translation.

Edge values at the model's inputs are ordinary again a few layers in. A piece alone gets them
directly, at the shapes that it saw, and costs little however large the model is.
"""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mmrewrite.capture.locations import Line
from mmrewrite.checking.edge_values import STYLES, Style, large_integers, styles_for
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


_Candidate = tuple[Style, Sequence[int], Tensors]  # and which operands it changed
# Runs each piece on its operands, or skips it for None. Text stands for an error.
RunPieces = Callable[[Sequence[Tensors | None]], Sequence[Tensors | str | None]]


def suspects_among(
    pieces: Sequence[Piece],
    run: RunPieces,
    styles: Sequence[Style] = STYLES,
    integer_bits: int = 64,
    mixtures: int = 0,
) -> list[Suspect]:
    """Try `styles`, each operand's constants, `mixtures` of the styles, and large integers."""
    found: list[list[Suspect]] = [[] for _ in pieces]
    large = large_integers(integer_bits)
    trials = [
        _accepted(piece, _candidates(piece, styles, mixtures, large), large, seen)
        for piece, seen in zip(pieces, found, strict=True)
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


def _candidates(
    piece: Piece, styles: Sequence[Style], mixtures: int, large: Sequence[Style]
) -> Iterator[_Candidate]:
    usual, generator = piece.operands, torch.Generator().manual_seed(0)
    everything, chooser = range(len(usual)), random.Random(0)

    def made(style: Style, places: Sequence[int]) -> Iterator[_Candidate]:
        return ((style, *each) for each in styled(style, usual, usual, places, generator))

    for style in styles:
        yield from made(style, everything)
    for place, uses in enumerate(piece.judge.reference.uses):
        for style in styles_for(usual[place], uses):
            yield from made(style, [place])
    for _ in range(mixtures):
        chosen = [chooser.choice(styles) for _ in usual]
        drawn = [style(x, x, generator) for style, x in zip(chosen, usual, strict=True)]
        if changed := [place for place in everything if drawn[place] is not None]:
            mixed = [x if new is None else new for new, x in zip(drawn, usual, strict=True)]
            yield chosen[changed[0]], changed, mixed
    for style in large:
        yield from made(style, everything)


def _accepted(
    piece: Piece, candidates: Iterator[_Candidate], large: Sequence[Style], found: list[Suspect]
) -> Iterator[tuple[Style, Sequence[int], Tensors, Outcome]]:
    """Yield the candidates that the original accepts, until enough of them were found wrong."""
    reference = piece.judge.reference
    for style, changed, operands in candidates:
        if len(found) >= SUSPECTS:
            return
        outcome = reference.attempt(operands, piece.judge.first, through=reference.guard())
        if isinstance(outcome, Outcome):
            yield style, changed, operands, outcome
        elif style in large and len(changed) == 1:  # a larger one might not be stopped in time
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
