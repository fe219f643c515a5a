"""Open the layouts that several tasks share: a folder of inputs, and a table of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mmrewrite.errors import ConfigError
from mmrewrite.evaluation.files import SUFFIXES, Files, locate
from mmrewrite.evaluation.samples import Dataset, DataSpec, Metric, Sample
from mmrewrite.evaluation.tables import TABLE_SUFFIXES, MissingColumn, Roles, Row, Table, lines_of
from mmrewrite.runtime.tasks import Task

_FILE = ("file", "file name", "path", "file path")
_HEADINGS = {
    "text": ("text", "sentence", "review", "tweet", "comment", "message", "content", "input"),
    "image": ("image", "image path", "image file", "img", "photo", *_FILE),
    "audio": ("audio", "audio path", "audio file", "audio filepath", "wav", "wav filename", *_FILE),
}
PAIR: Roles = {
    "sentence1": ("sentence1", "sentence a", "text1", "text a", "premise", "question1", "text"),
    "sentence2": (
        "sentence2",
        "sentence b",
        "text2",
        "text b",
        "hypothesis",
        "question2",
        "text pair",
    ),
}


def input_role(task: Task) -> Roles:
    """Return the role of the column that holds a task's inputs."""
    kind = task.input_kind
    return {kind: _HEADINGS.get(kind, (kind, "input", *_FILE))}


def table_at(data: DataSpec, *layouts: Roles) -> Table | None:
    """Open the data's table in the first layout that fits, or return None if it is not a table.

    A folder stands for its metadata.csv, as on the Hugging Face hub. A layout fits if all but its
    last column, that of the answers, are there. A .txt file is a table if it has a header.
    """
    path = data.path / "metadata.csv" if os.path.isdir(data.path) else data.path
    if path.suffix.lower() not in TABLE_SUFFIXES or not os.path.isfile(path):
        return None
    if data.columns:
        fitting = [roles for roles in layouts if len(roles) >= len(data.columns)]
        return Table(path, min(fitting, key=len, default=layouts[0]), data.columns)
    errors: list[MissingColumn] = []
    for roles in layouts:
        try:
            table = Table(path, roles)
            for role in list(roles)[:-1]:
                table.require(role)
        except MissingColumn as error:
            errors += [error] if len(roles) > 1 or not errors else []
        else:
            return table if len(table.headings) > 1 or path.suffix.lower() != ".txt" else None
    if path.suffix.lower() != ".txt":
        raise errors[-1]  # that of the simplest layout with answers
    return None


def roots_of(table: Table, data: DataSpec) -> Sequence[Path]:
    """Return the folders under which the files that a table names may lie."""
    beside = table.path.parent
    usual = (beside / name for name in (table.path.stem, "images", "audio", "clips", "wavs"))
    return [data.root] if data.root else [beside, *usual, Path()]


def from_table(
    task: Task,
    data: DataSpec,
    table: Table,
    answer: str = "",
    truth: Callable[[str, object], object] = lambda cell, decoded: cell,
    metric: Callable[[], Metric] | None = None,
    notes: Sequence[str] = (),
) -> Dataset:
    """Return a sample for each row. `truth` reads the cell in the role `answer`, if any."""
    roots = roots_of(table, data)

    def sample(row: Row) -> Sample:
        cells = [cell for role, cell in row.cells.items() if role != answer]
        inputs = cells if task.input_kind == "text" else [locate(cell, roots) for cell in cells]
        name = f"{row.place}: {' / '.join(cells)!r:.80}"
        cell = row.cells.get(answer)
        return Sample(name, inputs, lambda decoded: cell and truth(cell, decoded), row.problem)

    samples, notes = map(sample, table), [*table.notes, *notes]
    if answer in table.headings:
        return Dataset(samples, len(table), metric, notes)
    return Dataset(samples, len(table), None, notes, table.lacks(answer) if answer else "")


def unlabelled(task: Task, data: DataSpec, expected: str = "") -> Dataset:
    """Return the inputs in a folder, a table or a file of lines. `expected` would have labels."""
    path, kind, suffix = data.path, task.input_kind, data.path.suffix.lower()
    if table := table_at(data, input_role(task)):
        dataset = from_table(task, data, table)
    elif os.path.isdir(path):
        files = Files(path, kind)
        dataset = Dataset((Sample(str(x), [x]) for x in files), len(files), notes=files.notes)
    elif kind == "text" and suffix == ".txt":
        samples = (Sample(f"{path.name}, line {n}: {x!r:.80}", [x]) for n, x in lines_of(path))
        dataset = Dataset(samples, sum(1 for _ in lines_of(path)))
    elif suffix in SUFFIXES.get(kind, [suffix]):
        dataset = Dataset([Sample(str(path), [path])], 1)
    else:
        expected = expected or f"a folder or a CSV of {kind} inputs"
        raise ConfigError(f"{path} is no data for {task.name}. Give {expected}.")
    return replace(dataset, unlabelled=expected and f"{path} has no labels. Give {expected}.")
