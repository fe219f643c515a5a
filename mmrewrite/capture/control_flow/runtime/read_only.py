"""A list of dynamic length holds copies, so the lists, dicts and objects in it may not change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from mmrewrite.capture.control_flow.runtime.values import DEEPEST, parts_of
from mmrewrite.capture.control_flow.subgraphs.regions import Recording, Unsupported
from mmrewrite.rewriters.module_state import holds_same

_CHANGED = (
    "an item of a list of dynamic length is changed in place, which the list would not show. "
    "Make a new item, as in `tokens + [word]`, or change a copy"
)


@dataclass
class _Entry:
    holder: Any
    content: dict[Any, Any]
    node: Node  # has the line


class ReadOnly:
    """Watches the containers that have been put in such a list, or taken from one."""

    def __init__(self, recording: Recording):
        self._recording = recording
        self._entries: dict[int, _Entry] = {}

    def add(self, value: Any, depth: int = 0) -> None:
        """Watch `value` and the containers in it."""
        content = _content(value)
        if content is None or depth > DEEPEST or id(value) in self._entries:
            return
        if not isinstance(value, tuple):
            self._entries[id(value)] = _Entry(value, content, self._recording.marker())
        for part in (parts_of(value) or {}).values():
            self.add(part, depth + 1)

    def check(self, *changed: Any) -> None:
        """Raise `Unsupported` if one has changed since it was added, or is among `changed`."""
        named = set(map(id, changed))
        for key, entry in self._entries.items():
            if key in named or not holds_same(_content(entry.holder), entry.content):
                self._entries = {}
                raise Unsupported(_CHANGED, entry.node)

    def forget(self, holder: Any) -> None:
        """Stop watching a container that has been put back as it was before it was added."""
        self._entries.pop(id(holder), None)


def _content(value: Any) -> dict[Any, Any] | None:
    parts = parts_of(value)
    if parts is None and isinstance(value, list):  # of dynamic length
        parts = vars(value)
    return None if parts is None else dict(parts)
