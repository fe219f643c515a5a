"""Find the configs that an installed package ships, which are named `package::path`."""

from __future__ import annotations

import contextlib
import importlib.util
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from mmrewrite.errors import ConfigError, did_you_mean

_PATCHING = threading.RLock()


def packaged_config(name: str) -> Path:
    """Return the file that `package::path` names, without importing the package."""
    package, _, relative = name.partition("::")
    folder = _folder_of(package) / ".mim" / "configs"
    if (folder / relative).is_file():
        return folder / relative
    known = [file.relative_to(folder).as_posix() for file in folder.rglob("*.py")]
    raise ConfigError(
        f"There is no config {relative!r} in {folder}.{did_you_mean(relative, known)}"
    )


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    if spec is None or spec.origin is None:
        raise ConfigError(f"A config of the package {package!r} is named. Install that package.")
    return Path(spec.origin).parent


@contextlib.contextmanager
def finding_packages() -> Iterator[None]:
    """Have mmengine find bases in packages without `pkg_resources`, which setuptools dropped."""
    from mmengine.config import config

    find_file = config.Config._get_cfg_path

    def find_base(name: str, heir: str) -> tuple[str, str | None]:
        if "::" not in name:
            return find_file(name, heir)  # type: ignore[no-any-return]
        return str(packaged_config(name)), name.partition("::")[0]

    with (
        _PATCHING,
        mock.patch.object(config.Config, "_get_cfg_path", staticmethod(find_base)),
        mock.patch.object(config, "get_installed_path", lambda name: str(_folder_of(name))),
    ):
        yield
