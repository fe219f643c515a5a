"""Find the files in a folder that a task can read, without holding a list of them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmrewrite.errors import ConfigError
from mmrewrite.runtime.tasks.audio import AUDIO_SUFFIXES
from mmrewrite.runtime.tasks.images import IMAGE_SUFFIXES

SUFFIXES = {"image": IMAGE_SUFFIXES, "audio": AUDIO_SUFFIXES, "text": (".txt",)}

_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


def walk(folder: Path, _above: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield the files under `folder` in order, through links too, without the hidden ones."""
    if (real := os.path.realpath(folder)) in _above:
        return
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise ConfigError(f"The folder {folder} can't be read: {error.strerror}.") from error
    for name in names:
        if not name.startswith(".") and name not in _LITTER:
            path = folder / name
            yield from walk(path, _above | {real}) if os.path.isdir(path) else [path]


class Files:
    """The files of one kind of input under a folder. Of a plugin's own kind, that is all files.

    `notes` tells of the other files. A folder without any raises `ConfigError`.
    """

    def __init__(self, folder: Path, kind: str, suffixes: Sequence[str] = ()):
        self.folder, self._suffixes = folder, suffixes or SUFFIXES.get(kind)
        self._count, others, example = 0, 0, None
        for path in walk(folder):
            if self._fits(path):
                self._count += 1
            else:
                others, example = others + 1, example or path
        if not self._count:
            known = f" ({', '.join(self._suffixes)})" if self._suffixes else ""
            raise ConfigError(f"{folder} holds no {kind} files{known}. Check the path.")
        more = f", and so are {others - 1} more" if others > 1 else ""
        self.notes = [f"{example} is no {kind} file, and is left out{more}."] if others else []

    def _fits(self, path: Path) -> bool:
        return not self._suffixes or path.suffix.lower() in self._suffixes

    def __iter__(self) -> Iterator[Path]:
        return filter(self._fits, walk(self.folder))

    def __len__(self) -> int:
        return self._count


def locate(name: str, roots: Sequence[Path]) -> Path:
    """Return a file that a data set names, under the first root that has it, or else the first."""
    spellings = dict.fromkeys([name, name.replace("\\", "/")])
    paths = [root / os.path.expanduser(each) for root in roots for each in spellings]
    return next(filter(os.path.isfile, paths), paths[0])
