"""Find a config file and have mmengine read it.

mmengine knows only clean UTF-8 and paths, runs the Python tags in YAML, and recurses without end
on a `_base_` cycle. So each file in the chain is checked here first, and mmengine gets a clean
copy in which `_base_` points at the other copies.
"""

from __future__ import annotations

import ast
import os
import re
import tempfile
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrewrite.config import values
from mmrewrite.config.documents import parse_document, read_text
from mmrewrite.config.packages import finding_packages, packaged_config
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.plugins import load_plugins
from mmrewrite.errors import ConfigError, RewriteError, did_you_mean, summarize

SUFFIXES = (".py", ".yaml", ".yml", ".json")

_PLACEHOLDER = re.compile(r"\{\{\s*(?:_base_\.|['\"]?\$|file)[^{}]*\}\}")
_FIRST_TOKEN = 7_310_582_946_000_000  # stands in for a placeholder, in or outside a string


def builtin_configs() -> dict[str, Path]:
    """The repository's configs/ folder, which a wheel holds inside the package."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def read_config(
    name: str | os.PathLike[str] | None, options: Mapping[str, Any] | None = None
) -> Any:
    """Return the mmengine `Config` for a file, a built-in config, a backend's name or None.

    `options` maps dotted keys to values that override the file's.
    """
    from mmengine.config import Config

    data, text, path = ({}, "", None) if name is None else _read(os.fspath(name))
    for key, value in (options or {}).items():
        data = _overridden(data, key.split("."), value, key)
    try:
        return Config(data, cfg_text=text or "\n", filename=path)
    except KeyError as error:
        raise ConfigError(f"{error.args[0]}.") from error


def _read(name: str) -> tuple[dict[str, Any], str, Path]:
    from mmengine.config import Config

    with tempfile.TemporaryDirectory() as scratch:
        copies = _Copies(Path(scratch))
        path = copies.locate(name, Path())
        try:
            with finding_packages():
                read = Config.fromfile(str(copies.of(path)), import_custom_modules=False)
        except RewriteError:
            raise
        except RecursionError as error:
            raise ConfigError(f"{path} inherits from itself, or nests too deeply.") from error
        except Exception as error:
            raise ConfigError(f"{copies.place_of(error) or path}: {summarize(error)}") from error
    return read.to_dict(), read.text, path


def _overridden(holder: Any, steps: list[str], value: Any, key: str) -> Any:
    """Return a copy of `holder` with `value` at the end of `steps`."""
    if not steps:
        return value
    step = int(steps[0]) if re.fullmatch(r"-?[0-9]{1,9}", steps[0]) else steps[0]
    if isinstance(holder, (list, tuple)) and step in range(len(holder)):
        return [
            _overridden(item, steps[1:], value, key) if index == step else item
            for index, item in enumerate(holder)
        ]
    if not steps[0] or not isinstance(holder, (dict, type(None))):
        raise ConfigError(f"The option {key} can't be set: {holder!r} has no part {steps[0]!r}.")
    return {**(holder or {}), step: _overridden((holder or {}).get(step), steps[1:], value, key)}


class _Copies:
    """Clean copies of a config and its bases."""

    def __init__(self, scratch: Path):
        self._scratch = scratch
        self._made: dict[Path, Path] = {}

    def locate(self, name: str, folder: Path) -> Path:
        path = folder / os.path.expanduser(name)
        if os.path.isfile(path):
            if path.suffix.lower() not in SUFFIXES:
                raise ConfigError(f"{path} is not a config: use {', '.join(SUFFIXES)}.")
            return path
        if "::" in name:
            return packaged_config(name)
        builtin = builtin_configs()
        if name in builtin:
            return builtin[name]
        load_plugins()
        if name in BACKENDS:  # a plugin's backend needs no file
            made = self._scratch / f"{name}.py"
            made.write_text(f"backend_config = dict(type={name!r})", encoding="utf-8")
            return made
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        known = [*builtin, *BACKENDS, *(file for file in beside if file.endswith(SUFFIXES))]
        hint = (
            did_you_mean(path.name.lower(), known)
            or f" Give a file or one of {', '.join(builtin)}."
        )
        place = "" if folder == Path() else f" in {folder}"
        raise ConfigError(f"There is no config {name!r}{place}.{hint}")

    def of(self, path: Path, heirs: tuple[Path, ...] = ()) -> Path:
        path = path.resolve()
        if path in heirs:
            chain = " -> ".join(file.name for file in (*heirs[heirs.index(path) :], path))
            raise ConfigError(f"_base_ forms a cycle: {chain}. Remove one of these links.")
        if path not in self._made:
            text = read_text(path)
            text = re.sub(r"\{\{\s*fileDirname\s*\}\}", lambda _: path.parent.as_posix(), text)
            clean = self._python if path.suffix.lower() == ".py" else self._document
            self._made[path] = clean(text, (*heirs, path))
        return self._made[path]

    def place_of(self, error: BaseException) -> str | None:
        """The user's file and line that raised `error`."""
        originals = {str(copy): path for path, copy in self._made.items()}
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename in originals:
                return f"{originals[frame.filename]}, line {frame.lineno}"
        return None

    def _python(self, text: str, chain: tuple[Path, ...]) -> Path:
        path = chain[-1]
        try:
            tree = ast.parse(_PLACEHOLDER.sub("0", text))
        except SyntaxError as error:
            raise ConfigError(f"{path}, line {error.lineno}: {error.msg}.") from error
        if not tree.body and len(chain) == 1:
            raise ConfigError(f"{path} is empty.")
        for node in tree.body:
            if isinstance(node, ast.With):
                return path  # `with read_base():` imports by the file's own location
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_base_":
                bases = self._bases(_literal(node.value, path), chain)
                lines, last = text.split("\n"), node.end_lineno or node.lineno
                rest = lines[last - 1].encode()[node.end_col_offset :].decode()
                lines[node.lineno - 1 : last] = [""] * (last - node.lineno + 1)
                lines[last - 1] = f"_base_ = {bases!r}{rest}"
                return self._write(path, ".py", "\n".join(lines))
        return self._write(path, ".py", text)

    def _document(self, text: str, chain: tuple[Path, ...]) -> Path:
        import yaml

        placeholders = dict.fromkeys(_PLACEHOLDER.findall(text))
        tokens = {found: str(_FIRST_TOKEN + index) for index, found in enumerate(placeholders)}
        data = parse_document(_PLACEHOLDER.sub(lambda match: tokens[match[0]], text), chain[-1])
        data["_base_"] = self._bases(data.get("_base_"), chain)
        text = yaml.safe_dump(data, sort_keys=False)
        for placeholder, token in tokens.items():
            text = text.replace(token, placeholder)
        return self._write(chain[-1], ".yaml", text)

    def _bases(self, given: object, chain: tuple[Path, ...]) -> list[str]:
        return [
            name  # mmengine takes the package of "package::path" for the base's scope
            if "::" in name
            else str(self.of(self.locate(name.replace("\\", "/"), chain[-1].parent), chain))
            for name in values.read(values.List[values.Name], given, f"{chain[-1]}: _base_")
        ]

    def _write(self, path: Path, suffix: str, text: str) -> Path:
        copy = Path(tempfile.mkdtemp(dir=self._scratch)) / (path.stem + suffix)
        copy.write_text(text, encoding="utf-8")
        return copy


def _literal(node: ast.expr, path: Path) -> object:
    try:
        return ast.literal_eval(node)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{path}, line {node.lineno}: write out the names in _base_.") from error
