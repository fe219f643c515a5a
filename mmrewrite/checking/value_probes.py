"""Probes with other values, at the example's sizes."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from mmrewrite.checking.edge_values import NOT_FINITE, STYLES, Style, large_integers, styles_for
from mmrewrite.checking.probing import Prober
from mmrewrite.checking.reference import Tensors
from mmrewrite.checking.results import CheckResult
from mmrewrite.runtime.signature import ValueRange

GROUPS = 4  # with more inputs than this, several get a style together


def probe_values(prober: Prober, result: CheckResult, follows_data: bool) -> bool:
    """Say whether the model accepted values like the example's.

    `follows_data` says that its sizes or branches may depend on values.
    """
    accepted = prober.at_values("other values", "near", "near", "close")
    accepted |= prober.at_values("larger values", "wide", "large")
    for level in ("faint", "low", "high") if follows_data else ():
        prober.at_values(f"{level} values", level)
    everything, usual = range(len(prober.example)), prober.example
    for style in STYLES:
        if probe_style(prober, style, usual, everything) is False:
            result.rejected.append(style.name)
    for number, spec in enumerate(prober.signature.inputs):
        uses = prober.judge.reference.uses[number]
        for style in styles_for(usual[number], uses, prober.signature.bounds(spec)):
            probe_style(prober, style, usual, [number])
    large = large_integers(prober.integer_bits)
    for group in _groups([n for n in everything if not usual[n].is_floating_point()]):
        all(probe_style(prober, style, usual, group, apart=False) for style in large)
    unbounded = [n for n in everything if _bounds(prober, n) == (None, None)]
    excuse = "only finite inputs count"
    probe_style(prober, NOT_FINITE, usual, unbounded, apart=False, excuse=excuse)
    return accepted


def probe_style(
    prober: Prober,
    style: Style,
    usual: Tensors,
    inputs: Collection[int],
    *,
    apart: bool = True,
    excuse: str | None = None,
) -> bool | None:
    """Give the style to `inputs` together, and to each alone, as one may hide another's fault.

    Say whether the model accepted any of that, or return None if the style fits none of them.
    """
    names, accepted = [spec.name for spec in prober.signature.inputs], []
    for group, tensors in styled(style, usual, prober.example, inputs, prober.generator, apart):
        where = f" in {', '.join(names[n] for n in group):.60}" if len(group) < len(names) else ""
        accepted.append(prober.at_edge(style.name + where, tensors, excuse))
    return any(accepted) if accepted and not prober.halted else None


def styled(
    style: Style,
    usual: Tensors,
    example: Tensors,
    inputs: Collection[int],
    generator: torch.Generator,
    apart: bool = True,
) -> Iterator[tuple[Sequence[int], list[torch.Tensor]]]:
    """Yield groups of the inputs that the style fits, each with `usual` changed in that group."""
    drawn = {n: style(usual[n], example[n], generator) for n in inputs}
    made: Mapping[int, torch.Tensor] = {n: t for n, t in drawn.items() if t is not None}
    groups = _groups(list(made)) if apart and len(made) > 1 else []
    for group in [list(made), *groups] if made else []:
        yield group, [made[n] if n in group else tensor for n, tensor in enumerate(usual)]


def _groups(inputs: Sequence[int]) -> list[Sequence[int]]:
    return [inputs[start::GROUPS] for start in range(min(len(inputs), GROUPS))]


def _bounds(prober: Prober, number: int) -> ValueRange:
    return prober.signature.bounds(prober.signature.inputs[number])
