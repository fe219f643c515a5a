"""Read CSV and TSV files a row at a time, as spreadsheets and scripts save them."""

from __future__ import annotations

import csv
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mmrewrite.errors import ConfigError, did_you_mean
from mmrewrite.evaluation.samples import library

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # those that Excel offers in the West
_MESSY = 0.2  # charset_normalizer's own limit, which other code pages read as cp1252 exceed
_DELIMITERS = "\t,;|"  # with one column all fit, and texts are the least likely to hold a tab
_HEAD_BYTES, _HEAD_ROWS = 1 << 20, 20  # where the encoding and the header are looked for

Roles = Mapping[str, Sequence[str]]  # the headings that a column may have, best first


class Row(NamedTuple):
    """`cells` are by role. `problem` says why the row can't be used, if it can't."""

    place: str
    cells: Mapping[str, str]
    problem: str | None


class MissingColumn(ConfigError):
    """A table's header lacks a column that is needed."""


class _Header(NamedTuple):
    delimiter: str
    line: int
    headings: list[str]
    columns: dict[str, int]


class Table:
    """A file's rows below its header, which is the first row that names most of the `roles`.

    The first role's column must be there. `columns` are the user's own headings for the roles.
    """

    def __init__(self, path: Path, roles: Roles, columns: Sequence[str] = ()):
        if len(columns) > len(roles):
            raise ConfigError(f"--columns takes at most the headings of: {', '.join(roles)}.")
        self.path, self._encoding = path, _encoding_of(path)
        self._roles = {r: [x] for r, x in zip(roles, columns, strict=False)} if columns else roles
        self._header = self._find_header()
        self.headings = {r: self._header.headings[n] for r, n in self._header.columns.items()}
        for role in list(self._roles)[: len(columns) or 1]:
            self.require(role)
        self._quoting: int = csv.QUOTE_MINIMAL
        try:
            self._count = sum(1 for _ in self)
        except _BadQuotes:
            if self._header.delimiter != "\t":
                raise
            self._quoting = (
                csv.QUOTE_NONE
            )  # as in GLUE, where a quote is a character like any other
            self._count = sum(1 for _ in self)
        if not self._count:
            raise ConfigError(f"{path} has no rows below its header. Is it the right file?")
        note = f"{path} is not Unicode, and is read as Windows-1252."
        self.notes = [note] if self._encoding == "cp1252" else []

    def require(self, role: str) -> None:
        """Raise `MissingColumn` unless the table has this column."""
        if role not in self.headings:
            raise MissingColumn(self.lacks(role))

    def lacks(self, role: str) -> str:
        """Say that a column is missing, and how to name it."""
        name, headings = self._roles.get(role, [role])[0], self._header.headings
        found = (
            f"Its first row is {', '.join(map(repr, headings)):.200}" if headings else "It's empty"
        )
        return (
            f"{self.path} has no column {name!r}.{did_you_mean(name, headings)} {found}. Give it a "
            f"header such as {','.join(self._roles)}, or name its own headings with --columns."
        )

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        header = self._header
        for line, cells in self._records(header.delimiter, self._quoting, header.line):
            cells += [""] * (len(header.headings) - len(cells))
            by_role = {role: cells[column] for role, column in header.columns.items()}
            problem = next((f"Its {role} is empty." for role, x in by_role.items() if not x), None)
            if any(cells[len(header.headings) :]):
                problem = (
                    f"It has more cells than the header. Quote texts with {header.delimiter!r}."
                )
            yield Row(f"{self.path.name}, line {line}", by_role, problem)

    def _find_header(self) -> _Header:
        found = [_Header(",", 0, [], {})]
        for delimiter in _DELIMITERS:
            records = self._records(delimiter, csv.QUOTE_MINIMAL, strict=False)
            try:
                for line, cells in itertools.islice(records, _HEAD_ROWS):
                    found.append(_Header(delimiter, line, cells, self._columns_in(cells)))
            except _BadQuotes:
                continue
        return max(found, key=lambda x: (len(x.columns), x.line > 0, -x.line, len(x.headings)))

    def _columns_in(self, cells: Sequence[str]) -> dict[str, int]:
        keys, columns = [_key(cell) for cell in cells], dict[str, int]()
        for role, names in self._roles.items():
            places = (n for name in names for n, key in enumerate(keys) if key == _key(name))
            if (place := next((n for n in places if n not in columns.values()), None)) is not None:
                columns[role] = place
        return columns

    def _records(
        self, delimiter: str, quoting: int, after: int = 0, strict: bool = True
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line and the cells of each row that is not blank, below line `after`."""
        line = after + 1
        with open(self.path, encoding=self._encoding) as file:
            lines = itertools.islice(file, after, None)
            dialect = {"delimiter": delimiter, "quoting": quoting, "strict": strict}
            reader = csv.reader(lines, skipinitialspace=True, **dialect)  # type: ignore[arg-type]
            try:
                for cells in reader:
                    if any(cells := [cell.strip() for cell in cells]):
                        yield line, cells
                    line = after + reader.line_num + 1
            except UnicodeError as error:
                raise _not_text(self.path) from error
            except csv.Error as error:
                raise _BadQuotes(
                    f"{self.path}, line {line}, is not CSV ({error}). Close its quote, and write a "
                    'quote inside quotes as "".'
                ) from error


class _BadQuotes(ConfigError):
    pass


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line that is not blank."""
    with open(path, encoding=_encoding_of(path)) as file:
        try:
            yield from ((n, line.strip()) for n, line in enumerate(file, 1) if line.strip())
        except UnicodeError as error:
            raise _not_text(path) from error


def _key(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()


def _encoding_of(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from error
    if len(head) == _HEAD_BYTES:
        head = head.rpartition(b"\n")[0]
    # The library ranks by how much a text looks like prose, but what decodes as Unicode is Unicode.
    matches = library("charset_normalizer").from_bytes(
        head, cp_isolation=_ENCODINGS, threshold=math.inf
    )
    match = min(matches, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in str(match) or (match.encoding == "cp1252" and match.chaos > _MESSY):
        raise _not_text(path)
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def _not_text(path: Path) -> ConfigError:
    return ConfigError(f'{path} is not text in a known encoding. Save it as "CSV UTF-8".')
