"""Choose the next token from a model's logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmrewrite.errors import ExportError


class Sampler:
    """Applies the penalty, the temperature, `top_k` and `top_p` in turn, as transformers does.

    At a temperature of 0 it takes the likeliest token.
    """

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float,
        repetition_penalty: float,
        seed: int | None,
    ):
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._penalty, self._random = repetition_penalty, np.random.default_rng(seed)

    def __call__(self, logits: np.ndarray, earlier: Sequence[int]) -> int:
        """Return the token that follows `earlier`, given a logit for each in the vocabulary."""
        if self._penalty != 1:
            logits, seen = logits.copy(), logits[earlier]
            logits[earlier] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)
        best = int(logits.argmax())  # or the first NaN
        if not np.isfinite(logits[best]):
            raise ExportError(
                f"The model gives a logit of {logits[best]}, so no token can be chosen. If it was "
                "deployed in fp16, deploy it in fp32."
            )
        if not self._temperature:
            return best
        weights = np.exp((logits.astype(np.float64) - logits[best]) / self._temperature)
        if self._top_k and self._top_k < len(weights):
            weights[weights < np.partition(weights, -self._top_k)[-self._top_k]] = 0
        if self._top_p < 1:
            ordered = np.sort(weights)[::-1]
            sums = ordered.cumsum()
            weights[weights < ordered[np.searchsorted(sums, self._top_p * sums[-1])]] = 0
        sums = weights.cumsum()
        return int(np.searchsorted(sums, self._random.random() * sums[-1], side="right"))
