"""Sizes that a file computes as it runs, and whose value for the example is known all the same.

To torch such a size is one opaque symbol, so it assumes nothing about it, and the formulas of the
sizes that follow from it stay short.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mmrewrite.torch_compat.export_program import assume


def derived_size(value: torch.Tensor, example: int | None) -> Any:
    """Turn a 0-d integer tensor into a size of at least 1. `example` is None if it is unknown."""
    size: Any = value.item()
    if isinstance(size, torch.SymInt):
        assume(size >= 1)
        if example is not None:
            _examples(size.node.shape_env)[size.node.expr] = example
    return size


def example_of(size: Any) -> int | None:
    """What a size is for the example, or None if the data decides. Asking assumes nothing."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    env: Any = size.node.shape_env
    formula = size.node.expr
    known = {**env.backed_var_to_val, **_examples(env)}
    values = {symbol: known.get(symbol) for symbol in formula.free_symbols}
    return None if None in values.values() else int(formula.subs(values))


def fixed_if_constant(size: Any) -> Any:
    """Return a plain number for a size that a search finds to be the same for all inputs.

    So it is with the count of tiles whose side follows the image's, and torch can't prove that.
    The number is under a guard, which the check tests.
    """
    import sympy

    from mmrewrite.capture.control_flow.subgraphs import size_facts

    if not isinstance(size, torch.SymInt) or size_facts.follows_data(size.node.expr):
        return size
    env: Any = size.node.shape_env
    example = example_of(size)
    if size_facts.witness(env, sympy.Ne(size.node.expr, example)) is not None:
        return size
    assume(size == example)
    return example


def _examples(env: Any) -> dict[Any, int]:
    return vars(env).setdefault("mmrewrite_examples", {})


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """In the middle of a capture, compute with real tensors and record nothing."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
