"""Notice accidental specialization: a guard that is only true of a small example.

If a feature map of the example fits one window, `reshape` learns that there is always one, and
the file has a 1 in place of a formula. A capture has no data, so a larger example costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

from mmrewrite.capture.sizes.assumptions import Assumption
from mmrewrite.runtime.signature import Signature, Sizes

_GROWTH = (2, 4, 8, 16)


def _accidental_guards(
    signature: Signature, found: Sequence[Assumption], sizes: Sizes
) -> list[Assumption]:
    """List the operators' equations that a larger example breaks."""
    return [
        assumption
        for assumption in found
        if not assumption.is_branch
        and "==" in assumption.text
        and not assumption.holds(_grown(signature, sizes, [assumption], _GROWTH[-1]))
    ]


def larger_sizes(signature: Signature, found: Sequence[Assumption], sizes: Sizes) -> Sizes | None:
    """Return larger sizes that break each accidental guard and keep the branches, or None."""
    suspects = _accidental_guards(signature, found, sizes)
    for factor in _GROWTH if suspects else ():
        larger = _grown(signature, sizes, suspects, factor)
        same_path = all(assumption.holds(larger) for assumption in found if assumption.is_branch)
        if same_path and not any(assumption.holds(larger) for assumption in suspects):
            return larger
    return None


def _grown(signature: Signature, sizes: Sizes, about: Sequence[Assumption], factor: int) -> Sizes:
    names = {name for assumption in about for name in assumption.axes}
    return {**sizes, **{name: signature.axes[name].nearest(factor * sizes[name]) for name in names}}
