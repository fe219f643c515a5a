"""From whatever the user gave as a config to a `DeployConfig`."""

from __future__ import annotations

import contextlib
import copy
import difflib
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmrewrite.backends import DEFAULT_BACKEND
from mmrewrite.backends.base import BuildOptions, get_backend
from mmrewrite.config import values
from mmrewrite.config.backend import ShapeRange, parse_build, parse_ranges
from mmrewrite.config.files import read_config
from mmrewrite.config.ir import IrConfig, parse_ir, parse_value_ranges
from mmrewrite.config.model import ModelSpec, refuse_misspellings
from mmrewrite.config.values import Flag, List, Name
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.environment import Environment, choose_backend, plain_name
from mmrewrite.core.plugins import load_plugins
from mmrewrite.errors import ConfigError, RewriteError, summarize

SECTIONS = (
    "onnx_config",
    "ir_config",
    "backend_config",
    "partition_config",
    "pipeline_config",
    "calib_config",
    "rewrite_config",
    "codebase_config",
    "custom_imports",
)
# At the top level these do nothing, though a config may use them as variables.
_HOMES = {
    "opset_version": "onnx_config",
    "dynamic_axes": "onnx_config",
    "input_names": "onnx_config",
    "output_names": "onnx_config",
    "value_ranges": "onnx_config",
    "narrow": "onnx_config",
    "stateful": "onnx_config",
    "save_file": "onnx_config",
    "single_file": "onnx_config",
    "raw_outputs": "codebase_config",
    "padded_detections": "codebase_config",
    "precision": "backend_config",
    "disable": "rewrite_config",
    "strict": "rewrite_config",
}


@dataclass(frozen=True)
class DeployConfig:
    """A config, parsed.

    `raw` is the user's own object, which rules get as `cfg`. `ignored` has a sentence for each key
    that is not acted on. `partition`, `calib` and the model's keys are validated by the one step
    that acts on each, so a config may hold anything there if that step doesn't run.
    """

    raw: Any
    backend: str
    ir: IrConfig
    build: BuildOptions
    ranges: Mapping[str, ShapeRange]
    partition: Mapping[str, Any] | None = None
    calib: Mapping[str, Any] | None = None
    ignored: tuple[str, ...] = ()
    folder: Path | None = None  # of the config file
    strict: bool = False  # rewrite_config.strict
    task: str | None = None  # codebase_config.task
    block_plugins: tuple[str, ...] = ()  # rewrite_config.block_plugins
    raw_outputs: bool = False  # codebase_config.raw_outputs

    def with_ranges(self, value_ranges: object, narrow: object = None) -> DeployConfig:
        """Return the config with the keywords of `export` laid over its own keys."""
        ranges = {**self.ir.value_ranges, **parse_value_ranges(value_ranges, "value_ranges")}
        flag = self.ir.narrow if narrow is None else values.flag(narrow, "narrow")
        return replace(self, ir=replace(self.ir, value_ranges=ranges, narrow=flag))

    def with_state(self, stateful: object) -> DeployConfig:
        """Return the config with the keyword `stateful`, unless None, laid over its own key."""
        flag = self.ir.stateful if stateful is None else values.flag(stateful, "stateful")
        return replace(self, ir=replace(self.ir, stateful=flag))

    def with_ir(self, **keys: Any) -> DeployConfig:
        """Return the config with these keys of `onnx_config` replaced, where rules see them too."""
        raw = copy.copy(self.raw)
        section = "ir_config" if raw.get("ir_config") else "onnx_config"
        raw[section] = {**(raw.get(section) or {}), **keys}
        return replace(self, raw=raw, ir=replace(self.ir, **keys))

    def with_raw_outputs(self) -> DeployConfig:
        """Return the config with the rules of its `codebase_config.task` switched off."""
        raw = copy.copy(self.raw)
        raw["codebase_config"] = {**raw["codebase_config"], "raw_outputs": True}
        return replace(self, raw=raw, raw_outputs=True)

    def model_spec(self, **given: str | None) -> ModelSpec:
        """Return the config's model, with its files located. What is `given` takes its place."""
        refuse_misspellings(self.raw.keys())
        given = {key: value for key, value in given.items() if value is not None}
        own = {key: self.raw.get(key) for key in ModelSpec.known_keys() if key not in given}
        spec = ModelSpec.read(own, "")
        file, colon, factory = (spec.model or "").rpartition(":")
        if file.endswith(".py"):
            spec = replace(spec, model=f"{self.find(file)}{colon}{factory}")
        if spec.checkpoint:
            spec = replace(spec, checkpoint=str(self.find(spec.checkpoint)))
        return replace(spec, **given)  # type: ignore[arg-type]

    def written_inputs(self) -> list[str]:
        """Return the config's `inputs` as `--input` takes them, with their files located."""
        return ModelSpec(inputs=self.raw.get("inputs")).written_inputs(
            lambda text: str(self.find(text)) if os.path.isfile(self.find(text)) else text
        )

    def find(self, path: str) -> Path:
        """Locate a path that the config names: from the working directory, else beside the file."""
        given = Path(os.path.expanduser(path))
        if self.folder and not os.path.exists(given) and os.path.exists(self.folder / given):
            return self.folder / given
        return given


def parse_config(cfg: Any, backend: object = None) -> DeployConfig:
    """Check a dict, an mmengine `Config`, a file, a built-in config's name or None.

    The modules that the config names are imported, so that their rules and backends exist.
    """
    raw = read_config(cfg) if isinstance(cfg, (str, os.PathLike)) else {} if cfg is None else cfg
    env = Environment.of(raw, backend)
    ignored = _check_top_level(raw)
    filename = getattr(raw, "filename", None)
    folder = Path(filename).absolute().parent if isinstance(filename, str) else None
    load_plugins(env.block_plugins, env.strict)
    ignored += import_modules(raw, folder)
    name = choose_backend(raw, backend, DEFAULT_BACKEND)
    if name not in BACKENDS:
        get_backend(name)  # raises, with the nearest name
    ir = parse_ir(raw, ignored)
    if ir.single_file and not (BACKENDS[name].ir == "onnx" and get_backend(name).keeps_onnx):
        ignored.append(f"single_file is not acted on, as the {name} backend writes no ONNX file.")
    codebase = values.mapping(raw.get("codebase_config"), "codebase_config")
    task = plain_name(codebase.get("task"))
    if (is_raw := codebase.get("raw_outputs")) not in (None, True, False):  # rules read it as it is
        raise ConfigError(f"codebase_config.raw_outputs must be True or False, not {is_raw!r}.")
    is_single = task is not None if ir.single_file is None else ir.single_file
    return DeployConfig(
        raw,
        name,
        ir,
        replace(parse_build(raw, name, ir.stem, ignored), single_file=is_single),
        parse_ranges(raw, ir.input_names, ignored),
        values.mapping(raw.get("partition_config"), "partition_config") or None,
        values.mapping(raw.get("calib_config"), "calib_config") or None,
        tuple(ignored),
        folder,
        env.strict,
        None if task is None else str(task),
        env.block_plugins,
        bool(is_raw),
    )


def _check_top_level(cfg: Any) -> list[str]:
    """Other keys are allowed, as rules may read them. One that is nearly a section is a typo."""
    ignored = []
    for key in cfg.keys() if hasattr(cfg, "keys") else ():
        if key in SECTIONS or not isinstance(key, str) or key.startswith("_"):
            continue
        if meant := next((section for section in SECTIONS if _resembles(key, section)), None):
            raise ConfigError(f"A config has no key {key!r}. Did you mean {meant!r}?")
        if key in _HOMES:
            homes = (cfg.get(section) for section in (_HOMES[key], "ir_config"))
            if not any(isinstance(home, Mapping) and key in home for home in homes):
                ignored.append(f"{key} is not acted on at the top level. Put it in {_HOMES[key]}.")
    return ignored


def _resembles(key: str, section: str) -> bool:
    def near(ours: str, theirs: str, cutoff: float) -> bool:
        return difflib.SequenceMatcher(None, ours, theirs).ratio() >= cutoff

    key = key.lower().replace("-", "_")
    (topic, _, tail), (our_topic, _, our_tail) = key.rpartition("_"), section.rpartition("_")
    return near(key, section, 0.93) or (near(topic, our_topic, 0.75) and near(tail, our_tail, 0.75))


@dataclass(frozen=True)
class _CustomImports(values.Section):
    imports: List[Name] = ()
    allow_failed_imports: Flag = False


def named_modules(cfg: Any) -> list[tuple[str, str, bool]]:
    """List each module that the config names, with its key and whether it may fail to import."""
    custom = _CustomImports.read(cfg.get("custom_imports"), "custom_imports")
    listed = values.mapping(cfg.get("codebase_config"), "codebase_config").get("module")
    key = "codebase_config.module"
    return [
        *((name, "custom_imports.imports", custom.allow_failed_imports) for name in custom.imports),
        *((name, key, False) for name in values.read(List[Name], listed, key)),
    ]


def import_modules(cfg: Any, folder: Path | None) -> list[str]:
    """Import what the config names, and return a sentence for each failure that it allows."""
    failures = []
    for module, key, optional in named_modules(cfg):
        try:
            with importable_from(Path.cwd(), *([folder] if folder else [])):
                importlib.import_module(module)
        except RewriteError:
            raise
        except Exception as error:
            problem = f"{key} names {module!r}, which failed to import ({summarize(error)})."
            if not optional:
                raise ConfigError(
                    f"{problem} It is looked for on PYTHONPATH, in the working directory "
                    "and beside the config."
                ) from error
            failures.append(problem)
    return failures


@contextlib.contextmanager
def importable_from(*folders: Path) -> Iterator[None]:
    """Search `folders` for modules, after everything that is installed."""
    added = [name for name in dict.fromkeys(map(str, folders)) if name not in sys.path]
    sys.path.extend(added)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
