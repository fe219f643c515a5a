"""Find the size that a cache never grows past, such as one that is cut to `[..., -n:]`."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.checking.reference import Outcome, Tensors
from mmrewrite.checking.state.discovery import ModelWithState
from mmrewrite.checking.state.probes import with_example_state
from mmrewrite.runtime.axes import Axis
from mmrewrite.runtime.signature import Signature, Sizes

OVERSIZES = (4099, 65537)
MOST_ELEMENTS = 2**23


def bounds_of(state: ModelWithState, signature: Signature, tensors: Tensors) -> Iterator[Axis]:
    """Yield the state's axes that have a greatest size. `tensors` end with the example's state.

    A bound that is wrong can't make a result wrong, since a runner refuses to go past it.
    """
    start, count = signature.sizes_of(tensors), len(signature.given_inputs)
    free = [name for name in start if name not in state.axes and name not in state.streams.held]

    def after(name: str, size: int, factor: int) -> int | None:
        """The axis's size after one call from `size`, with inputs `factor` times as long."""
        axes = [signature.axes[each] for each in free]
        longer = {a.name: a.largest or a.nearest(factor * start[a.name]) for a in axes}
        sizes: Sizes = {**start, **(longer if factor > 1 else {}), name: size}
        if max(math.prod(spec.shape_at(sizes)) for spec in signature.inputs) > MOST_ELEMENTS:
            return None
        fed = with_example_state(
            state, signature, resized(signature, tensors, sizes)[:count], dict(sizes)
        )
        reference = state.reference(fed)
        outcome = reference.attempt(fed, through=reference.guard())
        if not isinstance(outcome, Outcome):
            return None
        following = zip(state.specs, outcome.outputs[-len(state.specs) :], strict=True)
        return next(t.shape[spec.shape.index(name)] for spec, t in following if name in spec.shape)

    for name, reached in state.largest.items():
        for size in (n for n in (2 * reached + 3, *OVERSIZES) if n > reached):
            bound = after(name, size, 4)
            if bound and reached <= bound < size and after(name, size + 1, 8) == bound:
                if (after(name, bound, 8) or 0) <= bound:
                    yield Axis(name, max=bound)
                break
