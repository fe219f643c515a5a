"""Python's `min`, `max` and `sorted` of symbolic numbers, as formulas.

torch makes one only of two integers. Otherwise Python compares, which keeps the example's side.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.types import py_sym_types
from torch.utils._pytree import tree_flatten, tree_map

from mmrewrite.capture.locations import is_asked_by_model
from mmrewrite.capture.sizes.symbolic_math import NUMBERS, as_number, as_tensor, select
from mmrewrite.torch_compat.fake_kernels import is_fake

Function = Callable[..., Any]

_PLAIN = (int, float, bool)
_MOST_SORTED = 16  # items, as each pair of them is compared


def with_formulas(notice: Callable[[], None], stock: Function) -> Function:
    """Wrap the function that torch puts in place of `min` and `max`. `notice` hears of each use."""

    def choose(*args: Any, real_callable: Function, tensor_callable: Function, **named: Any) -> Any:
        largest, key = tensor_callable is torch.maximum, named.get("key")
        if len(args) == 1 and is_fake(args[0]) and args[0].ndim == 1 and not named:
            notice()
            return args[0].amax() if largest else args[0].amin()
        items = tuple(args[0]) if len(args) == 1 else args
        scores = [key(item) for item in items] if key else None
        is_symbolic = any(map(_is_symbolic, scores or items))
        if is_symbolic and is_asked_by_model():
            found = _extreme(largest, items, scores)
            if found is not NotImplemented:
                notice()
                return found
        if scores:
            return items[real_callable(range(len(items)), key=scores.__getitem__)]
        if is_symbolic and not named:
            pair = {"real_callable": real_callable, "tensor_callable": tensor_callable}
            return functools.reduce(functools.partial(stock, **pair), items)
        return real_callable(items, **named)

    return choose


def _extreme(largest: bool, items: Sequence[Any], scores: Sequence[Any] | None) -> Any:
    """Return the `max` or `min` of `items`, or the item with that of `scores`, one for each.

    It is NotImplemented for what has no formula, such as a choice among modules.
    """
    if not all(map(_is_scalar, scores or items)):
        return NotImplemented
    if scores is None:
        return functools.reduce(functools.partial(_of_two, largest), items)
    if not _are_alike(items):
        return NotImplemented
    best, top = items[0], scores[0]
    for item, score in zip(items[1:], scores[1:], strict=True):
        wins = score > top if largest else score < top
        best, top = _either(wins, item, best), _of_two(largest, top, score)
    return best


def sorted_(
    iterable: Iterable[Any], /, *, key: Function | None = None, reverse: Any = False
) -> Any:
    """`sorted`, with a formula for each place if a few numbers are ordered by symbolic ones."""
    if torch.compiler.is_dynamo_compiling():
        return sorted(iterable, key=key, reverse=reverse)
    items = list(iterable)
    return in_order(items, [key(item) for item in items] if key else None, reverse)


def in_order(unsorted: Sequence[Any], keys: Sequence[Any] | None, reverse: Any) -> list[Any]:
    """Sort items by `keys`, one for each, or else by themselves."""
    items, scores = list(unsorted), list(keys or unsorted)
    is_open = any(map(_is_symbolic, scores)) and len(items) <= _MOST_SORTED
    if not is_open or not all(map(_is_scalar, scores)) or (keys and not _are_alike(items)):
        order = sorted(range(len(items)), key=scores.__getitem__, reverse=reverse)
        return [items[place] for place in order]
    for last in range(len(items) - 1, 0, -1):  # a bubble sort, which is stable
        for place in range(last):
            pair = slice(place, place + 2)
            (a, b), (x, y) = scores[pair], items[pair]
            scores[pair] = _of_two(bool(reverse), a, b), _of_two(not reverse, b, a)
            if keys:
                swap = b > a if reverse else b < a
                items[pair] = _either(swap, y, x), _either(swap, x, y)
    return items if keys else scores


def _is_symbolic(item: Any) -> bool:
    return isinstance(item, py_sym_types) or is_fake(item)


def _are_alike(items: Sequence[Any]) -> bool:
    """Whether all are numbers, or containers of one form that hold only numbers."""
    rows, forms = zip(*map(tree_flatten, items), strict=True)
    are_numbers = all(isinstance(leaf, NUMBERS) for row in rows for leaf in row)
    return are_numbers and all(form == forms[0] for form in forms)


def _either(condition: Any, yes: Any, no: Any) -> Any:
    return tree_map(functools.partial(select, condition), yes, no)


def _is_scalar(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return all(isinstance(size, int) and size == 1 for size in item.shape)
    return isinstance(item, NUMBERS)


def _of_two(largest: bool, first: Any, second: Any) -> Any:
    """As in Python, `second` wins only by a comparison that is true, which none with NaN is."""
    beats = operator.gt if largest else operator.lt
    if torch.is_tensor(first) or torch.is_tensor(second):
        return select(beats(second, first), second, first)
    first, second = as_number(first), as_number(second)
    if type(first) in _PLAIN and type(second) in _PLAIN:
        return second if beats(second, first) else first
    if type(first) in _PLAIN and _may_be_nan(second):  # torch would swap the two
        second = as_tensor(second).nan_to_num(first, math.inf, -math.inf).item()
    number, bound = (first, second) if isinstance(first, py_sym_types) else (second, first)
    if type(bound) is float and not math.isfinite(bound):
        return first if math.isnan(bound) else bound if beats(bound, 0) else number
    if isinstance(number, torch.SymInt) and type(bound) is float and bound.is_integer():
        hint: Any = number.node.hint  # `min(n, 1e9)` is an index, if it is one in the example
        bound = int(bound) if hint is not None and beats(hint, bound) else bound
    formula: Function = torch.sym_max if largest else torch.sym_min
    return formula(number, bound)


def _may_be_nan(number: Any) -> bool:
    return isinstance(number, torch.SymFloat) and number.node.hint is None
