"""What each release of ONNX Runtime can run on a CPU.

`tools/runtime_releases.py` reads that from the releases themselves, into releases.json. Each
release there lists the operators that differ from the release before it.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mmrewrite.core.environment import section
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.loader import version_numbers
from mmrewrite.runtime.sessions.onnxruntime import installed_version
from mmrewrite.runtime.sessions.onnxruntime_web import find_package

TABLE = Path(__file__).with_suffix(".json")
VARIADIC = "..."  # ends the "inputs" of an operator that takes any number
_OPEN = 2**31 - 1

# By "domain::Operator version", the dtypes of each type variable, with spaces between them. One
# that is not standard also has its "attributes", and its "inputs" as name:variable.
Kernels = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True, eq=False)
class Release:
    """A release such as "1.23", its kernels, and the latest opset that it opens, if known."""

    version: str
    kernels: Kernels
    opset: int | None = None

    def is_before(self, version: str) -> bool:
        """Say whether this release is older than `version`."""
        return version_numbers(self.version) < version_numbers(version)

    def has(self, operator: str, dtype: str | None = None) -> bool:
        """Say whether any version of an operator has a kernel; with `dtype`, one for that."""
        found = (facts for key, facts in self.kernels.items() if key.startswith(f"{operator} "))
        return any(dtype is None or dtype in facts["T"].split() for facts in found)


@functools.cache
def releases() -> dict[str, Release]:
    """Return the known releases by version, oldest first."""
    found, kernels = {}, dict[str, Mapping[str, str]]()
    for version, entry in json.loads(TABLE.read_text(encoding="utf-8")).items():
        merged = (kernels | entry["kernels"]).items()
        kernels = {key: value for key, value in merged if value is not None}
        found[version] = Release(version, kernels, entry["opset"])
    return found


def find_release(given: object) -> Release:
    """Return the release that `backend_config.runtime_version` names. A patch number is ignored."""
    known, key = list(releases()), "backend_config.runtime_version"
    match = re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", str(given))
    if not match or (isinstance(given, float) and len(match[2]) < 2):  # 1.30 has become 1.3
        raise ConfigError(f"{key} must be a version in quotes, as in '1.30', not {given!r}.")
    if (version := f"{match[1]}.{match[2]}") in known:
        return releases()[version]
    if version_numbers(version) < version_numbers(known[0]):
        raise ConfigError(
            f"{key} is {given}, and the oldest ONNX Runtime whose kernels are known is {known[0]}. "
            "For an older one, set backend_config.portable=True and a lower "
            "onnx_config.opset_version, and try the file there."
        )
    raise ConfigError(
        f"{key} is {given}, and the kernels of ONNX Runtime are known for {known[0]} to "
        f"{known[-1]}. Give {known[-1]}: later releases open its files too."
    )


@functools.cache
def installed_release() -> Release:
    """Return the release that `load` runs files in here; without one, the latest that is known."""
    version = _minor(installed_version() or list(releases())[-1])
    return releases().get(version) or Release(version, installed_kernels())


@dataclass(frozen=True)
class Limits:
    """What a config keeps an ONNX file to: standard operators, and the kernels of one release."""

    KEYS = ("portable", "runtime_version", "web")

    portable: bool = False
    release: Release | None = None

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> Limits:
        """Read the keys of `backend_config`. With `web`, the release is at most that package's."""
        for key in ("portable", "web"):
            if (given := settings.get(key)) not in (None, True, False):
                raise ConfigError(f"backend_config.{key} must be True or False, not {given!r}.")
        version = settings.get("runtime_version")
        named = [] if version is None else [find_release(version)]
        if settings.get("web") and (web := find_package()) and _minor(web.version) in releases():
            named.append(releases()[_minor(web.version)])
        return cls(bool(settings.get("portable")), min(named, key=_order, default=None))

    @classmethod
    def in_config(cls, cfg: object) -> Limits:
        """Read them from a whole config, as a rule gets it."""
        given = section(cfg, "backend_config")
        own = {key: value for key, value in given.items() if value is not None}
        return cls.of({**section(given, "common_config"), **own})

    @property
    def oldest(self) -> Release:
        """The file must run in the config's release and in the installed one. This is the older."""
        return min(filter(None, (self.release, installed_release())), key=_order)

    def allow(self, *operators: str, since: str | None = None) -> bool:
        """Say whether the file may hold these non-standard operators, as of release `since`."""
        is_recent = since is None or not self.oldest.is_before(since)
        return not self.portable and is_recent and all(map(self.oldest.has, operators))


def _order(release: Release) -> list[int]:
    return version_numbers(release.version)


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def operator_name(domain: str, op_type: str) -> str:
    """Return "Relu" for the default domain, and "com.microsoft::Gelu" for another."""
    return f"{domain}::{op_type}" if domain not in ("", "ai.onnx") else op_type


@functools.cache
def installed_kernels() -> Kernels:
    """Read the CPU kernels from the registry of the ONNX Runtime that is installed."""
    import onnx
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    schemas: dict[str, list[runtime.schemadef.OpSchema]] = {}
    for schema in runtime.get_all_operator_schema():
        schemas.setdefault(operator_name(schema.domain, schema.name), []).append(schema)
    found: dict[str, dict[str, str]] = {}
    for kernel in runtime.get_all_opkernel_def():
        name, (first, last) = operator_name(kernel.domain, kernel.op_name), kernel.version_range
        last = first if last == _OPEN else last  # an open range serves no later schema
        for schema in schemas.get(name, ()) if kernel.provider == "CPUExecutionProvider" else ():
            if first <= schema.since_version <= last:
                facts = found.setdefault(f"{name} {schema.since_version}", {})
                for variable, types in kernel.type_constraints.items():
                    dtypes = {each[7:-1] for each in types if each.startswith("tensor(")}
                    facts[variable] = " ".join(sorted({*facts.get(variable, "").split(), *dtypes}))
                if not onnx.defs.has(schema.name, schema.domain):
                    more = [VARIADIC] if schema.max_input == _OPEN else []
                    inputs = [f"{each.name}:{each.typeStr}" for each in schema.inputs]
                    facts["inputs"] = " ".join([*inputs, *more])
                    facts["attributes"] = " ".join(sorted(schema.attributes))
    return found
