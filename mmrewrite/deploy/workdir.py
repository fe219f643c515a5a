"""Replace a deployment so that a failure, Ctrl-C or a kill at any moment leaves a usable one.

Files are built elsewhere. Before the first of them moves in, the earlier deployment is linked into
a hidden folder. While that exists it is the deployment; renaming it away commits the new one.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from mmrewrite.core.disk_space import DiskFullError, explaining_full_disk, is_full
from mmrewrite.errors import ConfigError, ExportError, summarize
from mmrewrite.runtime.manifest import MANIFEST, PREVIOUS, deployment_in, read_manifest

_STAGING = ".mmrewrite-staging-"


@contextlib.contextmanager
def staging_for(work_dir: Path) -> Iterator[Path]:
    """Yield an empty folder on `work_dir`'s file system, once sure that we may write there."""
    nearest = next(path for path in (work_dir, *work_dir.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise ConfigError(
            f"{nearest} is not a folder that can be written to. Choose another work_dir."
        )
    _own_files(deployment_in(work_dir))
    device = nearest.stat().st_dev
    beside = nearest.parent if nearest == work_dir else nearest
    home = next(
        folder
        for folder in (Path(tempfile.gettempdir()), beside, nearest)
        if folder.stat().st_dev == device and os.access(folder, os.W_OK)
    )
    _remove_abandoned(home)
    with contextlib.ExitStack() as cleanup, _explaining_failed_writes(work_dir, home):
        root = Path(tempfile.mkdtemp(prefix=_STAGING, dir=home))
        cleanup.callback(shutil.rmtree, root, ignore_errors=True)
        with _locked(root):
            (root / "files").mkdir()
            yield root / "files"


@contextlib.contextmanager
def _explaining_failed_writes(work_dir: Path, home: Path) -> Iterator[None]:
    """Must end before the unfinished files are removed, which frees the space that they took."""
    folders = dict.fromkeys([home, Path(tempfile.gettempdir())])
    places = " or ".join(map(str, folders))
    try:
        with explaining_full_disk(
            f"Files are built in {places}. Free space there, or choose another work_dir or TMPDIR. "
            f"{work_dir} is as it was."
        ):
            yield
    except OSError as error:
        raise ExportError(
            f"The files could not be written ({summarize(error)}). {work_dir} is as it was."
        ) from error
    except ExportError as error:
        if not isinstance(error, DiskFullError) and (full := next(filter(is_full, folders), None)):
            advice = "Free some space and export again, before you look for a fault in the model."
            error.args = (f"The disk that holds {full} is full. {advice}\n{error}",)
        raise


def publish(staging: Path, files: Sequence[str], work_dir: Path) -> None:
    """Move `files` in, remove the earlier deployment's other files, and touch nothing else."""
    work_dir.mkdir(parents=True, exist_ok=True)
    with _locked(work_dir):
        _roll_back(work_dir)
        earlier = _own_files(work_dir)
        for name in files:
            if (work_dir / name).is_dir():
                raise ExportError(
                    f"{work_dir / name} is a folder. Move it, or choose another work_dir."
                )
        backup = staging.parent / "previous"
        backup.mkdir()
        for name in {*earlier, *files}:
            if (work_dir / name).is_file():
                _transfer(work_dir / name, backup / name, keep=True)
        added = [name for name in files if not (backup / name).exists()]
        try:
            _transfer(backup, work_dir / PREVIOUS)
            for name in sorted(files, key=lambda name: name == MANIFEST):
                _flush(staging / name)
                _transfer(staging / name, work_dir / name)
            for name in set(earlier) - set(files):
                (work_dir / name).unlink(missing_ok=True)
            _transfer(work_dir / PREVIOUS, backup)
        except BaseException:
            if (work_dir / PREVIOUS).exists():
                for name in added:
                    (work_dir / name).unlink(missing_ok=True)
                _roll_back(work_dir)
            raise


def _roll_back(work_dir: Path) -> None:
    previous = work_dir / PREVIOUS
    if previous.is_dir():
        for path in [path for path in previous.rglob("*") if path.is_file()]:
            target = work_dir / path.relative_to(previous)
            target.unlink(missing_ok=True)
            _transfer(path, target, keep=True)
        (previous / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(previous)


def _own_files(folder: Path) -> Sequence[str]:
    """The files of the deployment in `folder`.

    A manifest that isn't ours is not ours to replace.
    """
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return ()
    try:
        inside = folder.resolve()
        return [
            n
            for n in read_manifest(folder).files
            if (folder / n).parent.resolve().is_relative_to(inside)
        ]
    except ExportError:
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(200)
            if b'"format_version"' in start or not start.strip():
                return [MANIFEST]
    raise ConfigError(f"{path} is not mmrewrite's, and would be replaced. Choose another work_dir.")


def _transfer(source: Path, target: Path, keep: bool = False) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        (os.link if keep else os.replace)(source, target)
    except OSError as error:
        if not keep and error.errno != errno.EXDEV:  # two mounts can share a device number
            raise
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=target.parent) as nearby:
            copy = (shutil.copytree if source.is_dir() else shutil.copy2)(
                source, Path(nearby, "copy")
            )
            os.replace(copy, target)
        if not keep and source.is_dir():
            (source / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(source)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Hold an advisory lock, which the system frees if we are killed.

    Windows has none for folders.
    """
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError) if wait else contextlib.nullcontext():
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned(home: Path) -> None:
    """Remove what killed exports left behind. A live one holds a lock on its folder."""
    for folder in home.glob(f"{_STAGING}*/files") if sys.platform != "win32" else ():
        with contextlib.suppress(OSError), _locked(folder.parent, wait=False):
            shutil.rmtree(folder.parent)
