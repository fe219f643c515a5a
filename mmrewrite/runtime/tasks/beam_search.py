"""Beam search, which ranks and stops as transformers' `generate` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

# Given the beams' tokens so far, and which beam of the last call each continues, it returns the
# log-probabilities of their next tokens: beams x vocabulary.
Step = Callable[[Sequence[Sequence[int]], Sequence[int]], np.ndarray]


def beam_search(
    step: Step,
    end: int,
    max_new_tokens: int,
    num_beams: int,
    length_penalty: float = 1.0,
    early_stopping: bool | str = False,
) -> list[int]:
    """Return the best sequence, without its `end` token. With one beam, this is greedy search.

    A finished sequence scores its log-probability over `length ** length_penalty`.
    """
    beams: list[list[int]] = [[]]
    parents, totals = [0], np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, max_new_tokens + 1):
        scores = step(beams, parents) + totals[:, None]
        kept = []
        # Each beam may end here, so twice as many candidates leave enough that go on.
        for rank, (parent, token) in enumerate(_best(scores, 2 * num_beams)):
            if token != end and length < max_new_tokens:
                kept.append((parent, token))
            elif rank < num_beams:
                tokens = beams[parent] + ([] if token == end else [token])
                finished.append((scores[parent, token] / length**length_penalty, tokens))
        finished = sorted(finished, key=lambda each: -each[0])[:num_beams]
        if not (kept := kept[:num_beams]):
            break
        beams = [[*beams[parent], token] for parent, token in kept]
        parents, totals = [parent for parent, _ in kept], np.array([scores[at] for at in kept])
        if len(finished) == num_beams:
            hoped = max_new_tokens if early_stopping == "never" and length_penalty > 0 else length
            is_hopeless = totals[0] / hoped**length_penalty <= finished[-1][0]
            if is_hopeless or early_stopping is True or num_beams == 1:
                break
    return finished[0][1] if finished else []


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalise along the last axis."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _best(scores: np.ndarray, count: int) -> list[tuple[int, int]]:
    """Return the row and column of the highest scores, best first, less the impossible ones."""
    flat = scores.ravel()
    top = np.sort(np.argpartition(flat, -min(count, flat.size))[-count:])
    ordered = top[np.argsort(-flat[top], kind="stable")].tolist()
    return [divmod(index, scores.shape[1]) for index in ordered if flat[index] > -np.inf]
