"""The error of a model that gives token logits: the mean KL divergence from the float model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mmrewrite.quantization.accuracy import Evaluator, Measurement
from mmrewrite.quantization.channels import MASKED
from mmrewrite.quantization.samples import Sample, outputs_in
from mmrewrite.quantization.weights.layers import Use, watch_uses, weights_in

_ROWS = 16  # of logits at a time


@dataclass(frozen=True)
class TokenScores:
    """Means over `tokens` positions. A perplexity is that of each next token of the samples."""

    kl: float
    top1_agreement: float
    perplexity: float
    float_perplexity: float
    tokens: int

    def __str__(self) -> str:
        scores = (
            f"On {self.tokens} tokens, the mean KL divergence is {self.kl:.3g} and top-1 agreement "
            f"is {self.top1_agreement:.1%}."
        )
        if math.isnan(self.float_perplexity):
            return scores
        ours, theirs = self.perplexity, self.float_perplexity
        return f"{scores} Perplexity is {ours:.4g}, and {theirs:.4g} in float."


@dataclass(frozen=True)
class Logits:
    """A result whose output `path` has a score for each row of the model's largest table."""

    result: Any
    path: str
    ids: Tensor  # what was last looked up in that table


def find_logits(model: nn.Module, sample: Sample) -> Logits | None:
    """Run the model, and return its token logits if it gives any."""
    lookups: dict[str, Tensor] = {}

    def see(use: Use, ids: Tensor) -> None:
        if use.is_lookup:
            lookups[use.layer.name] = ids

    result, weights = watch_uses(model, sample, see), weights_in(model)
    for name in sorted(lookups, key=lambda name: -weights[name].numel()):
        rows, width = weights[name].shape[-2:]
        for path, y in outputs_in(result).items():
            fits = y.is_floating_point() and y.dim() > 1 and y.shape[-1] == rows
            if fits and (rows != width or "logits" in path):  # or else it is a hidden state
                return Logits(result, path, lookups[name])
    return None


def fisher_projection(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random sum of the logits, whose squared change estimates the mean KL divergence.

    KL = d' (diag(p) - p p') d / 2 for a small change d, and the weights have that covariance.
    """
    logits = logits.flatten(0, -2).float().clamp(min=-MASKED)
    p = logits.detach().softmax(-1)
    weights = torch.randn(p.shape, generator=generator).to(p).mul_(p.sqrt())
    weights -= p.mul_(weights.sum(-1, True))
    return torch.dot(logits.flatten(), weights.flatten()) / math.sqrt(2 * len(logits))


class TokenEvaluator(Evaluator):
    """Measures the mean KL divergence of the output `path`. `scores` are the latest."""

    def __init__(self, reference: nn.Module, samples: Sequence[Sample], path: str):
        self.path, self.ids = path, list[Tensor]()
        super().__init__(reference, samples, None, expected=self._expected(reference, samples))

    def _expected(self, reference: nn.Module, samples: Sequence[Sample]) -> Iterable[Tensor]:
        for sample in samples:
            found = find_logits(reference, sample)
            assert found is not None  # as the example has them
            self.ids.append(found.ids)
            yield outputs_in(found.result)[self.path]

    def measure(self, model: nn.Module) -> float:
        sums = torch.zeros(6, dtype=torch.float64)
        for expected, ids, result in zip(self.expected, self.ids, self.results(model), strict=True):
            following = torch.full(expected.shape[:-1], -1, device=expected.device)
            if ids.shape == following.shape:
                following[..., :-1] = ids[..., 1:]
            both = (
                x.flatten(0, -2).split(_ROWS) for x in (expected, outputs_in(result)[self.path])
            )
            sums += sum(map(_sums, *both, following.flatten().split(_ROWS)))
        kl, same = (sums[:2] / sums[2]).tolist()
        ours, theirs = (sums[3:5] / sums[5]).exp().tolist()
        self.scores = TokenScores(kl, same, ours, theirs, int(sums[2]))
        self.last = Measurement(math.inf if math.isnan(kl) else max(kl, 0.0))
        return self.last.error


def _sums(expected: Tensor, actual: Tensor, following: Tensor) -> Tensor:
    """Sum KL, agreement and rows; then each model's surprise, and the rows with a next token."""
    want, got = (x.float().clamp(min=-MASKED).log_softmax(-1) for x in (expected, actual))
    rows = (following >= 0).nonzero()[:, 0]
    surprise = (-x[rows, following[rows]].sum() for x in (got, want))
    same = (want.argmax(-1) == got.argmax(-1)).sum()
    sums: tuple[Tensor | int, ...] = (
        (want.exp() * (want - got)).sum(),
        same,
        len(want),
        *surprise,
        len(rows),
    )
    return torch.tensor([float(each) for each in sums], dtype=torch.float64)
