"""`sorted`, `max` and `min`, where the keys follow the data or the list's length is symbolic."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.conditions import kind_of
from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.looping import collect, is_long, listed
from mmrewrite.capture.control_flow.runtime.records import Records, stored
from mmrewrite.capture.control_flow.runtime.rows import Rows
from mmrewrite.capture.control_flow.runtime.sequences import kind_of_number
from mmrewrite.capture.control_flow.runtime.session import DATA, SESSION
from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported
from mmrewrite.capture.control_flow.subgraphs.size_facts import SYMBOLIC
from mmrewrite.capture.sizes.ordering import in_order

Key = Callable[[Any], Any] | None

_NO_DEFAULT = object()


def sorted_(iterable: Iterable[Any], /, *, key: Key = None, reverse: bool = False) -> Any:
    items, keys = _keyed(iterable, key)
    if _need_the_graph(keys):
        return stored([items]).selected(_order(keys, reverse))
    return in_order(items, key and keys, reverse)


def sort(items: Any, **options: Any) -> Any:
    """`items.sort(**options)`."""
    if isinstance(items, DynamicList):
        return items.become(sorted_(items, **options))
    if type(items) is not list or SESSION.get() is None:
        return items.sort(**options)
    items[:] = [*sorted_(items, **options)]
    return None


def first_few(function: Any, count: Any, iterable: Iterable[Any], key: Key = None) -> Any:
    """`heapq.nlargest` or `heapq.nsmallest`, which is given as `function`."""
    if SESSION.get() is None or getattr(function, "__module__", None) != "heapq":
        return function(count, iterable, **({"key": key} if key else {}))
    ordered = sorted_(iterable, key=key, reverse=function.__name__ == "nlargest")
    return ordered[: torch.sym_max(count, 0)]


def _extreme(largest: bool, *args: Any, key: Key = None, default: Any = _NO_DEFAULT) -> Any:
    plain = max if largest else min
    has_default = default is not _NO_DEFAULT
    if not args or SESSION.get() is None or (has_default and len(args) > 1):
        return plain(*args, key=key, **({"default": default} if has_default else {}))
    items = listed(args if len(args) > 1 else args[0])
    if has_default:
        return branch(items, lambda: _extreme(largest, items, key=key), lambda: default)
    if key is None and (best := _extreme_value(largest, items)) is not None:
        return best
    items, keys = _keyed(items, key)
    if _need_the_graph(keys):
        return stored([items]).at(_order(keys, largest)[0].item())
    ready = iter(keys)  # the builtin makes a formula of a choice among numbers
    return plain(items, key=lambda _: next(ready))


max_, min_ = functools.partial(_extreme, True), functools.partial(_extreme, False)


def _extreme_value(largest: bool, items: Any) -> Any:
    """Return the greatest or least of some numbers or tensors, and None for other items."""
    if isinstance(items, DynamicList):
        rows = items.stored()
        if not isinstance(rows, Rows) or _holds_lists(rows):
            return None
        best = rows.as_tensor().amax(0) if largest else rows.as_tensor().amin(0)
        return best.item() if rows.numbers else best
    if not all(isinstance(item, torch.Tensor) or kind_of_number(item) for item in items):
        return None
    if not any(isinstance(item, torch.Tensor) for item in items):
        return (max if largest else min)(items)
    beats = operator.gt if largest else operator.lt
    return functools.reduce(lambda best, item: torch.where(beats(item, best), item, best), items)


def _keyed(iterable: Iterable[Any], key: Key) -> tuple[Any, Any]:
    items = listed(iterable)
    return items, items if key is None else collect(items, lambda item: [key(item)])


def _need_the_graph(keys: Any) -> bool:
    """Keys that follow the sizes alone give a formula, or are compared under a guard."""
    if is_long(keys):
        return True
    return SESSION.get() is not None and len(keys) > 1 and any(map(_is_data, tree_leaves(keys)))


def _is_data(key: Any) -> bool:
    if isinstance(key, torch.Tensor):
        return getattr(key, "constant", None) is None
    return is_long(key) or (isinstance(key, SYMBOLIC) and kind_of(key) == DATA)


def _order(keys: Any, descending: bool) -> torch.Tensor:
    """Return the positions of the keys in sorted order. Equal keys keep theirs, as in Python."""
    table = stored([keys])
    order = torch.arange(table.count_of())
    for values in reversed(list(_criteria(table))):
        order = order[values[order].sort(stable=True, descending=descending).indices]
    return order


def _criteria(keys: DynamicList, is_first: bool = True) -> Iterator[torch.Tensor]:
    """Yield a vector for each part of the keys, in the order in which Python compares them."""
    if isinstance(keys, Records) and isinstance(keys.sample, (tuple, list)):
        for number, part in enumerate(keys.columns.values()):
            yield from _criteria(part, is_first and not number)
    elif isinstance(keys, Rows) and _holds_lists(keys):
        yield _ranks(keys)
    elif isinstance(keys, Rows) and keys.axis is None and _has_one_element(keys.data):
        values = keys.data.reshape(keys.count_of())
        yield values.long() if values.dtype is torch.bool else values
    elif is_first or (isinstance(keys, Records) and _has_own_order(keys.sample)):
        raise Unsupported(
            "these items are compared by the data, and are not numbers or tuples of numbers. "
            "Pass a `key=` that returns one"
        )  # Where only a tie would reach a tensor or a dict, the model raises on that tie.


def _has_one_element(stacked: torch.Tensor) -> bool:
    return all(isinstance(size, int) and size == 1 for size in stacked.shape[1:])


def _has_own_order(item: Any) -> bool:
    return not isinstance(item, dict) and any(
        getattr(type(item), name) is not getattr(object, name) for name in ("__lt__", "__gt__")
    )


def _holds_lists(rows: Rows) -> bool:
    return rows.nested or (rows.numbers and rows.data.ndim > (rows.axis is None))


def _ranks(lists: Rows) -> torch.Tensor:
    """Count for each list those that are less: at the first item that differs, or in length."""
    lists = Rows(lists.data.double(), True, lists.axis, lists.lengths)
    table = lists.padded(-torch.inf).flatten(1)
    ours, theirs = table[:, None], table[None]
    differs = ours != theirs
    is_first = differs & (differs.long().cumsum(2) == 1)
    return (is_first & (theirs < ours)).long().sum((1, 2))
