"""Call a decoder again and again, and keep its key-value cache from each call for the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from mmrewrite.runtime.binding import check_shapes, check_values
from mmrewrite.runtime.loader import BufferSession, Session
from mmrewrite.runtime.signature import Signature


class CacheSession(ABC):
    """A session whose runtime may be able to extend a cache where it lies."""

    @abstractmethod
    def with_cache(self, empty: Sequence[np.ndarray], capacity: int) -> Session | None:
        """Return a session without the cache among its inputs and outputs, or None if it can't.

        The cache starts as `empty`, and grows to at most `capacity` positions.
        """


def keeping_cache(
    session: Callable[..., Sequence[Any]], signature: Signature, batch: int, capacity: int
) -> Session:
    """Return a session on all but the cache, for `batch` sequences of up to `capacity` tokens.

    It raises `ExportError` for sizes and values that the file doesn't take.
    """
    given, cached = signature.inputs[: -signature.cache], signature.inputs[-signature.cache :]
    empty = [np.zeros(_shape(spec.shape, batch, 0), spec.dtype_name) for spec in cached]
    run = session.with_cache(empty, capacity) if isinstance(session, CacheSession) else None
    run = run or _passing_on(session, empty)
    short, length = replace(signature, inputs=(*given, cached[0])), 0
    axes, bounds = [*given[0].shape, cached[0].shape[-2]], list(map(signature.bounds, given))

    def step(inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """A token takes a few milliseconds, so the full checks run only to word an error."""
        nonlocal length
        count = inputs[0].shape[1]
        if not signature.allows(dict(zip(map(str, axes), (batch, count, length), strict=True))):
            past = SimpleNamespace(shape=_shape(empty[0].shape, batch, length))
            check_shapes(short, [*inputs, past])
        for spec, array, (low, high) in zip(given, inputs, bounds, strict=True):
            new = array[:, -count:].ravel().tolist()
            if (low is not None and min(new) < low) or (high is not None and max(new) > high):
                check_values(signature, spec, array, 64)
        length += count
        return run([np.ascontiguousarray(array) for array in inputs])

    return step


def _shape(shape: Sequence[Any], batch: int, length: int) -> tuple[int, ...]:
    return (batch, *shape[1:-2], length, shape[-1])


def _passing_on(session: Callable[..., Sequence[Any]], cache: Sequence[Any]) -> Session:
    """Give each call the cache that the last one returned. The file copies it as it grows."""
    count = len(cache)
    keep = (count,) if isinstance(session, BufferSession) else ()

    def run(inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        nonlocal cache
        outputs = session([*inputs, *cache], *keep)
        cache = outputs[-count:]
        return outputs[:-count]

    return run
