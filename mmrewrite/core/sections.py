"""Blocks that any stage can add to the report of the export under way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

NOTE = "Note"  # the title of a section that the report lists among its notes


@dataclass(frozen=True)
class Panel:
    """Lines of text under a picture, which is a data URL or empty."""

    title: str
    lines: Sequence[str]
    picture: str = ""


@dataclass(frozen=True)
class Section:
    """Paragraphs, a table, a bar plot and preformatted text; each is optional and plain JSON.

    `not_run` says which of the stage's checks could not be made, and why.
    `panels` stand side by side, on the page alone. An overview is at the top of the page.
    """

    title: str
    text: Sequence[str] = ()
    rows: Sequence[Mapping[str, Any]] = ()
    bars: Mapping[str, float] = field(default_factory=dict)
    code: str = ""
    not_run: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    is_overview: bool = False


_sections: ContextVar[list[Section] | None] = ContextVar("mmrewrite_sections", default=None)


def add_section(section: Section) -> bool:
    """Add `section` to the report, if one is being made and lacks it. Return whether it did."""
    sections = _sections.get()
    if sections is None or section in sections:
        return False
    sections.append(section)
    return True


def add_note(text: str) -> None:
    """Add a sentence to the notes of the export under way, once. Outside an export, do nothing."""
    add_section(Section(NOTE, [text]))


@contextlib.contextmanager
def collecting_sections() -> Iterator[list[Section]]:
    sections: list[Section] = []
    token = _sections.set(sections)
    try:
        yield sections
    finally:
        _sections.reset(token)
