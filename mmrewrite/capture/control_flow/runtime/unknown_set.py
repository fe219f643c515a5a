"""An object's set that differs between two paths. That does no harm unless it is used again."""

from __future__ import annotations

from typing import Any, NoReturn

from mmrewrite.capture.control_flow.subgraphs.regions import Unsupported


class UsedAfterJoin(Unsupported):
    """A value that could not be joined is needed after all."""


class UnknownSet:
    """Stands where the set called `name` was, and raises `UsedAfterJoin` on any use."""

    def __init__(self, name: str):
        self._name = name

    def _refuse(self, *args: Any) -> NoReturn:
        raise UsedAfterJoin(
            f"{self._name} is a set whose items depend on an earlier branch or loop. "
            "Give it the same items on every path"
        )

    add = discard = remove = update = copy = union = difference = intersection = _refuse
    __iter__ = __len__ = __contains__ = __eq__ = __reduce_ex__ = _refuse
    __or__ = __ror__ = __and__ = __rand__ = __sub__ = __rsub__ = _refuse
