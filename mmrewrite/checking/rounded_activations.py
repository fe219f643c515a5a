"""Check a file whose kernels round activations to int8, as those for weights in blocks do.

That rounding would hide a fault of its own size, and no two implementations agree on it for long:
one value rounds the other way, and later layers spread that. So the probes run with it switched
off, at float's tolerance, and one more call shows that it adds no more than it should.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mmrewrite.checking.reference import Tensors
from mmrewrite.comparison import distance

_MARGIN = 4  # times what the rounding adds in PyTorch
_LEAST = 0.02  # of an output's typical value


def problem_with_rounding(
    names: Sequence[str], exact: Tensors, simulated: Tensors, actual: Tensors
) -> str | None:
    """Say what is wrong if `actual` is much further from `exact` than `simulated` is.

    Medians are compared, as rounding may turn a choice, such as that of a token's expert.
    """
    for name, want, near, got in zip(names, exact, simulated, actual, strict=False):
        if want.is_floating_point() and want.numel() and want.shape == near.shape == got.shape:
            size, usual, error = (
                float(distance(want.cpu(), x.cpu()).median())
                for x in (torch.zeros_like(want), near, got)
            )
            if error > _MARGIN * usual + _LEAST * size:
                return (
                    "The file is right with activations in float, but not with the runtime's int8 "
                    f"kernels on this machine: on the example, {name} is typically off by "
                    f"{error:.3g}, where their rounding explains {usual:.3g}.\nUse another release "
                    "of the runtime, or another precision."
                )
    return None
