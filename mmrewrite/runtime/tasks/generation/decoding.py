"""The decoding loop: read the prompts, and then add one token to each at every step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from mmrewrite.runtime.tasks.generation.sampling import Sampler

# Takes `input_ids`, `attention_mask` and `position_ids`, keeps the cache, and gives the logits.
Step = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

TOKENS_AT_ONCE = 256  # of the prompts, as the decoder gives a row of logits for each


@dataclass
class Continuation:
    """A prompt's tokens followed by the new ones. It ends at a stop token, or at `longest`."""

    tokens: list[int]
    longest: int
    stop_tokens: Collection[int]
    sampler: Sampler
    start: int = field(init=False)

    def __post_init__(self) -> None:
        self.start = len(self.tokens)

    @property
    def has_stopped(self) -> bool:
        return len(self.tokens) > self.start and self.tokens[-1] in self.stop_tokens

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self.longest and not self.has_stopped


def capacity_for(rows: Sequence[Continuation]) -> int:
    """Return how many positions a batch can come to, with its padding."""
    return max(row.start for row in rows) + max(row.longest - row.start for row in rows)


def decode(step: Step, rows: Sequence[Continuation]) -> Iterator[None]:
    """Extend each row in place, and yield after every token. Short prompts are padded in front."""
    length = max(row.start for row in rows)
    ids = np.zeros((len(rows), capacity_for(rows)), np.int64)
    mask = np.ones_like(ids)
    for number, row in enumerate(rows):
        ids[number, length - row.start : length] = row.tokens
        mask[number, : length - row.start] = 0
    positions = np.maximum(mask.cumsum(1) - 1, 0)
    read, chunk = 0, max(TOKENS_AT_ONCE // len(rows), 1)
    while any(row.is_open for row in rows):
        end = min(read + chunk, length)
        logits = step(ids[:, read:end], mask[:, :end], positions[:, read:end])
        if (read := end) == length:
            for number, row in enumerate(rows):
                if row.is_open:
                    row.tokens.append(row.sampler(logits[number, -1], row.tokens))
                    ids[number, length] = row.tokens[-1]
            length += 1
            yield
