"""A user's library of custom operators, which travels in the work directory."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from mmrewrite.backends.base import Artifact, BuildOptions
from mmrewrite.errors import ConfigError, ExportError

LIBRARY = "custom_op_library"


def given_library(options: BuildOptions) -> Path | None:
    given = options.settings.get(LIBRARY)
    if given is None:
        return None
    if not isinstance(given, (str, os.PathLike)) or not os.path.isfile(os.path.expanduser(given)):
        raise ConfigError(
            f"backend_config.{LIBRARY} is {given!r}, which is not a file. Give the path of a "
            "shared library, from the working directory."
        )
    return Path(given).expanduser()


def copy_library(options: BuildOptions, folder: Path) -> dict[str, str]:
    """Return the settings that name the copy. Its values belong among the artifact's files."""
    source = given_library(options)
    if source is None:
        return {}
    name = f"{options.stem}.{source.name}"
    shutil.copyfile(source, folder / name)
    return {LIBRARY: name}


def stored_library(folder: Path, artifact: Artifact) -> str | None:
    name = artifact.settings.get(LIBRARY)
    if name is not None and name not in artifact.files:
        raise ExportError(
            f"The library {name!r} is not among the deployment's files. Export again."
        )
    return name and str((folder / name).absolute())
