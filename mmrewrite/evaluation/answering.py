"""Answer the files, folders and texts of a command line, and draw the answers."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmrewrite.errors import ConfigError, did_you_mean, summarize
from mmrewrite.evaluation.files import Files
from mmrewrite.runtime.tasks import Task
from mmrewrite.runtime.tasks.drawing import draw_result
from mmrewrite.runtime.tasks.images import IMAGE_SUFFIXES, read_image

_LIKE_A_FILE = re.compile(r"[.~]*/\S*|\S+\.txt", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    """A file or a text, the folder in which it was found, and the file to draw its result in."""

    source: Path | str
    folder: Path | None = None
    picture: Path | None = None


def list_inputs(task: Task, written: Sequence[str]) -> tuple[list[Input], list[str]]:
    """Return the inputs that the arguments stand for, and notes on files that were left out."""
    inputs: list[Input] = []
    notes: list[str] = []
    for text in written:
        path = Path(os.path.expanduser(text))
        if not text.strip():
            raise ConfigError(f"An input is empty. Give the {task.input_kind} to answer.")
        if task.input_kind == "text" and text.startswith("text:"):
            inputs.append(Input(text.removeprefix("text:")))
        elif os.path.isdir(path):
            files = Files(path, task.input_kind)
            inputs += [Input(file, path) for file in files]
            notes += files.notes
        elif os.path.exists(path):
            inputs.append(Input(path))
        elif task.input_kind == "text" and not _LIKE_A_FILE.fullmatch(text):
            inputs.append(Input(text))
        else:
            raise ConfigError(f"There is no file {text!r:.300}.{_next_step(task, path)}")
    return inputs, notes


def _next_step(task: Task, missing: Path) -> str:
    if task.input_kind == "text":
        return ' Check the path, or put "text:" in front if it is the text itself.'
    beside = os.listdir(missing.parent) if os.path.isdir(missing.parent) else []
    return did_you_mean(missing.name, beside) or f" {task.name} takes {task.input_kind} files."


def with_pictures(task: Task, inputs: Sequence[Input], output: Path) -> list[Input]:
    """Give each input a picture: `output` itself, or a PNG in that folder, but never an input."""
    if task.input_kind != "image":
        raise ConfigError(f"--output draws on images, and {task.name} takes none. Leave it out.")
    is_one = len(inputs) == 1 and inputs[0].folder is None
    if os.path.isdir(output) or not (output.suffix or os.path.exists(output)):
        pictures = _pictures_in(output, inputs)
    elif is_one and output.suffix.lower() in IMAGE_SUFFIXES:
        pictures = [output]
    elif is_one:
        raise ConfigError(f"--output {output} is no picture's name. End it with .png or .jpg.")
    elif output.suffix.lower() in IMAGE_SUFFIXES or os.path.exists(output):
        raise ConfigError(f"Each input gets a picture, so --output must be a folder, not {output}.")
    else:
        pictures = _pictures_in(output, inputs)
    originals = {_identity(each.source): each.source for each in inputs}
    for picture in filter(os.path.exists, pictures):
        if original := originals.get(_identity(picture)):
            raise ConfigError(
                f"--output would overwrite the input {original}. Give a place apart from them."
            )
    return [replace(each, picture=path) for each, path in zip(inputs, pictures, strict=True)]


def _identity(path: Path | str) -> tuple[int, int] | None:
    """Return what all the names and links of a file have in common."""
    return ((found := os.stat(path)).st_dev, found.st_ino) if os.path.exists(path) else None


def _pictures_in(folder: Path, inputs: Sequence[Input]) -> list[Path]:
    taken: dict[str, Path] = {}  # in lower case, as some file systems ignore case
    for each in inputs:
        source = Path(each.source)
        stem = source.relative_to(each.folder or source.parent).with_suffix("")
        names = (f"{stem}-{n}.png" if n > 1 else f"{stem}.png" for n in itertools.count(1))
        name = next(name for name in names if name.lower() not in taken)
        taken[name.lower()] = folder / name
    return list(taken.values())


def answer(task: Task, given: Input, options: Mapping[str, Any]) -> Any:
    """Return the task's result for one input, and draw it if the input has a picture."""
    result = call_with_options(task.answer, task.read(given.source, task.settings), options)
    if given.picture:
        picture = draw_result(read_image(given.source), result, task.labels)
        try:
            given.picture.parent.mkdir(parents=True, exist_ok=True)
            picture.save(given.picture, quality=92)
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(
                f"{given.picture} can't be written ({summarize(error)}). Give another --output."
            ) from error
    return result


def call_with_options(
    function: Callable[..., Any], decoded: object, options: Mapping[str, Any]
) -> Any:
    """Call a task's `answer`. An option that it doesn't take raises `ConfigError`."""
    try:
        return function(decoded, **options)
    except TypeError as error:
        for name in options:
            if f"unexpected keyword argument {name!r}" in str(error):
                raise ConfigError(f"This task has no option {name!r}. Leave it out.") from error
        raise
