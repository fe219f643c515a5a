"""Python's operators and builtins, for values that may be symbolic.

`name_` takes and returns what `name` does. A `Lazy` operand is evaluated only if Python would.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from mmrewrite.capture.control_flow.runtime.branching import branch
from mmrewrite.capture.control_flow.runtime.conditions import (
    Truth,
    as_flag,
    is_flag,
    not_,
    own_method,
    truth,
)
from mmrewrite.capture.control_flow.runtime.dynamic_list import DynamicList
from mmrewrite.capture.control_flow.runtime.looping import is_long, listed
from mmrewrite.capture.control_flow.runtime.memory import PythonState
from mmrewrite.capture.control_flow.runtime.records import Records
from mmrewrite.capture.control_flow.runtime.rows import Rows, steps_of
from mmrewrite.capture.control_flow.runtime.sequences import (
    DTYPES,
    Steps,
    is_dynamic,
    kind_of_number,
)
from mmrewrite.capture.control_flow.runtime.session import SESSION
from mmrewrite.capture.control_flow.subgraphs.regions import known_value
from mmrewrite.capture.control_flow.subgraphs.size_facts import SYMBOLIC

Lazy = Callable[[], Any]

_RELATIONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
_RELATIONS |= {">": operator.gt, ">=": operator.ge}


def _is_traced(*values: Any) -> bool:
    kinds = (torch.Tensor, *SYMBOLIC)
    return SESSION.get() is not None and any(isinstance(value, kinds) for value in values)


def and_(left: Any, right: Lazy) -> Any:
    return branch(left, right, lambda: False if isinstance(left, torch.SymBool) else left)


def or_(left: Any, right: Lazy) -> Any:
    return branch(left, lambda: True if isinstance(left, torch.SymBool) else left, right)


def all_of(first: Lazy, *rest: Lazy) -> Truth:
    """The truth of `a and b and ...`."""
    return branch(first(), lambda: all_of(*rest), lambda: False) if rest else truth(first())


def any_of(first: Lazy, *rest: Lazy) -> Truth:
    """The truth of `a or b or ...`."""
    return branch(first(), lambda: True, lambda: any_of(*rest)) if rest else truth(first())


def compare(left: Any, relation: str, right: Any, *rest: Any) -> Any:
    """`left < right` and the like. `rest` continues a chain: relations, and lazy operands."""
    result = _relate(left, relation, right)
    return and_(result, lambda: compare(right, rest[0], rest[1](), *rest[2:])) if rest else result


def _relate(left: Any, relation: str, right: Any) -> Any:
    if relation == "not in":
        return not_(_relate(left, "in", right))
    if relation == "in":
        if _is_traced(right) and isinstance(right, torch.Tensor):
            return as_flag((right == left).any())
        if isinstance(right, Rows) and right.numbers:
            return as_flag((right.as_tensor() == left).any())
        is_listed = type(right) in (list, tuple, set, frozenset, range, torch.Size)
        if is_listed and _is_traced(left) and all(isinstance(n, (int, float)) for n in right):
            return any_([left == item for item in right])
        return left in right
    if relation in ("is", "is not"):  # `right` is True or False
        same = left is right
        if isinstance(left, torch.SymBool) or is_flag(left):
            same = left if right else not_(left)
        return same if relation == "is" else not_(same)
    if relation in ("==", "!=") and (equal := _equal_lists(left, right)) is not None:
        return equal if relation == "==" else not_(equal)
    are_shapes = isinstance(left, tuple) and isinstance(right, tuple)
    if are_shapes or type(left) is type(right) is list:
        sizes = [*left, *right]
        if relation in ("==", "!=") and any(isinstance(n, torch.SymInt) for n in sizes):
            equal = len(left) == len(right) and all_(
                [*map(_relate, left, ["=="] * len(left), right)]
            )
            return equal if relation == "==" else not_(equal)
    return _RELATIONS[relation](left, right)


def _equal_lists(left: Any, right: Any) -> Truth | None:
    """Compare a list of numbers of dynamic length with another. Return None for other values."""
    left, right = (left, right) if isinstance(left, DynamicList) else (right, left)
    if not isinstance(left, DynamicList) or not isinstance(right, list):
        return None
    if type(right) is list and not right:
        return not_(left)
    if not isinstance(left, Rows) or left.axis is not None or left.data.ndim > 1:
        return None
    ours, theirs = Rows.of([[left, right]]).padded(0)
    return and_(bool_(len_(left) == len_(right)), lambda: as_flag((ours == theirs).all()))


def _reduced(decisive: bool, items: Iterable[Any]) -> Truth:
    """`any` if `decisive` is True, and `all` if it is False."""
    if is_long(items):
        flags: Any = (items.as_tensor() if isinstance(items, Steps) else items) != 0
        count = (flags == decisive).sum()
        return as_flag(count > 0 if decisive else count == 0)
    open_ones = []
    for condition in map(truth, items):
        if condition is decisive:
            return decisive
        open_ones += [] if isinstance(condition, bool) else [condition]
    if any(isinstance(condition, torch.Tensor) for condition in open_ones):
        open_ones = [c if torch.is_tensor(c) else torch.tensor(c) for c in open_ones]
    combine = operator.or_ if decisive else operator.and_
    return as_flag(functools.reduce(combine, open_ones)) if open_ones else not decisive


any_, all_ = functools.partial(_reduced, True), functools.partial(_reduced, False)


def bool_(value: Any = False) -> Truth:
    return as_flag(truth(value))


def len_(items: Any) -> Any:
    if isinstance(items, Steps):
        return items.count_of()
    if isinstance(items, torch.Tensor):
        return items.shape[0] if is_long(items) else len(items)
    return (own_method(items, "__len__") or len)(items)


def _number(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if (constant := known_value(value)) is None else constant


def range_(*args: Any) -> Any:
    if not _is_traced(*args):
        return range(*args)
    numbers = [_number(value) for value in args]
    if not any(map(is_dynamic, numbers)):
        return range(*numbers)
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    count = span if truth(stride == 1) is True else (span + stride - 1) // stride
    count = count if truth(count >= 0) is True else torch.sym_max(count, 0)
    return Steps(count, lambda n: start + n * step, lambda: torch.arange(count) * step + start)


def enumerate_(iterable: Any, start: int = 0) -> Any:
    steps = steps_of(iterable) if is_long(iterable) else None
    if steps is None:
        return enumerate(iterable, start)
    return Steps(steps.count_of(), lambda n: (n + start, steps.at(n)))


def zip_(*iterables: Any, strict: bool = False) -> Any:
    parts = [steps for item in iterables if (steps := steps_of(item)) is not None]
    if not any(map(is_long, iterables)) or len(parts) < len(iterables):
        return zip(*iterables, strict=strict)
    count = functools.reduce(torch.sym_min, (part.count_of() for part in parts))
    return Steps(count, lambda n: tuple(part.at(n) for part in parts))


def unzip(items: Any, **options: Any) -> Any:
    """`zip(*items)`."""
    items = listed(items) if isinstance(items, Steps) else items
    if isinstance(items, Records) and isinstance(items.sample, (tuple, list)):
        records = items.stored()
        if len(records.columns) == len(records.sample):
            return iter([part.copy() for part in records.columns.values()])
    return zip_(*items, **options)


def spliced(*parts: Any) -> Any:
    """`[*first, *second]`."""
    return functools.reduce(operator.add, map(listed, parts), [])


def reversed_(items: Any) -> Any:
    if isinstance(items, DynamicList):
        return items[::-1]
    if not isinstance(items, Steps):
        return reversed(items)
    return Steps(items.count_of(), lambda n: items.at(items.count_of() - 1 - n))


def _listed(kind: type, *args: Any) -> Any:
    if not args or not is_long(args[0]):
        return kind(*args)
    steps = steps_of(args[0])
    return steps.copy() if isinstance(steps, DynamicList) else steps


list_, tuple_ = functools.partial(_listed, list), functools.partial(_listed, tuple)


def extend(variable: Lazy, more: Any) -> Any:
    """`variable().extend(more)`, after which a plain list may have a dynamic length."""
    items = variable()
    if type(items) is list and is_long(more) and (memory := PythonState([variable])).knows(items):
        return memory.supersede(items, items + listed(more))
    return items.extend(more)


def sum_(items: Any, start: Any = 0) -> Any:
    items = listed(items) if is_long(items) else items
    if not isinstance(items, Rows):
        return sum(items, start)
    total = items.as_tensor().sum(0)
    return start + (total.item() if items.numbers else total)


def tolist(value: Any) -> Any:
    """`value.tolist()`, which is a list of dynamic length if the first axis is dynamic."""
    is_tensor = isinstance(value, torch.Tensor)
    if not is_tensor or not is_long(value):
        return value.tolist()
    dtype = next((d for d in DTYPES.values() if torch.can_cast(value.dtype, d)), value.dtype)
    return Rows(value.to(dtype, copy=True), numbers=True)


def repeated(items: list[Any], count: Any) -> Any:
    """`[item] * count`."""
    if len(items) != 1 or not isinstance(count, torch.SymInt) or not _is_traced(count):
        return items * count
    item, kind = items[0], kind_of_number(items[0])
    if not kind and not isinstance(item, torch.Tensor):
        return items * count
    row = torch.scalar_tensor(item, dtype=DTYPES[kind]) if kind else item
    count = count if truth(count >= 0) is True else torch.sym_max(count, 0)
    return Rows(row.expand(count, *row.shape), numbers=bool(kind))


def construct(kind: Any, data: Any) -> Any:
    """`torch.LongTensor(data)` and its kin, which no torch function mode sees."""
    is_list = isinstance(data, Steps) or (
        type(data) in (list, tuple) and _is_traced(*tree_leaves(data))
    )
    if not is_list or getattr(kind, "__module__", None) != "torch":
        return kind(data)
    return torch.tensor(
        data, dtype=torch.get_default_dtype() if kind is torch.Tensor else kind.dtype
    )


def with_bools(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, in a branch for each value of each symbolic bool among them."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    key = next((k for k, v in given.items() if isinstance(v, torch.SymBool) or is_flag(v)), None)
    if key is None:
        return function(*args, **kwargs)

    def call(value: bool) -> Any:
        plain = {**given, key: value}
        positional = [plain.pop(position) for position in range(len(args))]
        return with_bools(function, *positional, **plain)

    return branch(given[key], lambda: call(True), lambda: call(False))


def pick(items: Any, index: Any) -> Any:
    """`items[index]`, where `items` may be Python's and `index` the data's."""
    if type(items) not in (list, tuple) and not isinstance(items, (nn.ModuleList, nn.Sequential)):
        return items[index]
    index = _number(index) if _is_traced(index) else index
    if not isinstance(index, torch.SymInt):
        return items[index]
    if all(map(callable, items)):
        return lambda *args, **kwargs: _switch(
            index, len(items), lambda n: items[n](*args, **kwargs)
        )
    return _switch(index, len(items), lambda n: items[n])


def append_at(lists: Any, index: Any, *args: Any) -> Any:
    """`lists[index].append(*args)`, where the index or the number of lists may be symbolic."""
    if isinstance(lists, Rows) and lists.nested:
        lists[index] = lists[index] + [*args]
        return None
    index = _number(index) if type(lists) in (list, tuple) and _is_traced(index) else index
    if type(lists) in (list, tuple) and isinstance(index, torch.SymInt):
        return _switch(index, len(lists), lambda n: lists[n].append(*args))
    return lists[index].append(*args)


def _switch(index: Any, count: int, case: Callable[[int], Any]) -> Any:
    """Halve the range with each If, so that they nest no deeper than its logarithm."""
    position = index if truth(index >= 0) is True else (index + count) % count

    def among(low: int, high: int) -> Any:
        if high - low == 1:
            return case(low)
        middle = (low + high) // 2
        return branch(position < middle, lambda: among(low, middle), lambda: among(middle, high))

    return among(0, count)
