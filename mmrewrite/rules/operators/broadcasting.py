"""A dynamic size that is 1 in the example, and is broadcast there."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from mmrewrite.capture.sizes.derived_sizes import example_of
from mmrewrite.core.report import TargetRecord
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.rewriters.operator_capture import EXPORT
from mmrewrite.rules.operators.common import capture, known
from mmrewrite.torch_compat.export_program import assume
from mmrewrite.torch_compat.patches import TorchPatch


@capture(EXPORT)
def broadcast_as_the_example(export: Any, record: TargetRecord, *args: Any, **kwargs: Any) -> Any:
    """torch takes no dynamic size for 1, not even that of `x[:, 1:2]`. The check tests this."""

    def assuming_ones(origin: Callable[..., Any]) -> Callable[..., Any]:
        def broadcast(*shapes: Any) -> Any:
            tuples = [shape[::-1] for shape in shapes if isinstance(shape, Sequence)]
            for sizes in itertools.zip_longest(*tuples, fillvalue=1):
                ones = [size for size in sizes if _is_1_by_chance(size)]
                if ones and any(example_of(size) not in (1, None) for size in sizes):
                    record.fire()
                    for size in ones:
                        _settle(size)
            return origin(*shapes)

        return broadcast

    with contextlib.ExitStack() as undo:
        apply_patch(undo, TorchPatch.BROADCASTING, assuming_ones)
        return export(*args, **kwargs)


def _is_1_by_chance(size: Any) -> bool:
    is_one = isinstance(size, torch.SymInt) and bool(size.node.hint == 1)
    return is_one and not known(size == 1)


def _settle(size: Any) -> None:
    """torch can draw on `n >= 2`, and not on `min(2, n) - 1 == 1`."""
    import sympy
    from torch.utils._sympy.functions import Max, Min

    env = size.node.shape_env
    for choice in size.node.expr.atoms(Min, Max):
        for pair in itertools.combinations(choice.args, 2):
            low, high = sorted(pair, key=lambda each: each.xreplace(env.backed_var_to_val))
            env.evaluate_expr(sympy.Le(low, high))
    assume(size == 1)
