"""Start a capture again with a name shadowed, where Python insists on a plain number."""

from __future__ import annotations

import contextlib
import operator
from contextvars import ContextVar
from typing import Any

# Set where the capture driver starts again. In a user's own export call, a rule does that.
IS_DRIVEN: ContextVar[bool] = ContextVar("mmrewrite_is_driven", default=False)

_ABSENT = object()


class NeedsShadow(BaseException):
    """Tracing can get further if `name` is `shadow` in `owner`, a module's globals or a class.

    It is no `Exception`, which the model's code might catch.
    """

    def __init__(self, owner: Any, name: str, shadow: Any):
        where = owner.__name__ if isinstance(owner, type) else owner.get("__name__")
        super().__init__(f"{name} keeps sizes dynamic in {where}.")
        self.owner, self.name, self.shadow = owner, name, shadow

    def apply(self, undo: contextlib.ExitStack) -> None:
        """Put the shadow in place, until `undo` closes."""
        owner, name = self.owner, self.name
        is_class = isinstance(owner, type)
        put, drop = (setattr, delattr) if is_class else (operator.setitem, operator.delitem)
        before = (vars(owner) if is_class else owner).get(name, _ABSENT)
        put(owner, name, self.shadow)
        if before is _ABSENT:
            undo.callback(drop, owner, name)
        else:
            undo.callback(put, owner, name, before)
