"""What each release of ONNX Runtime can run on a CPU.

`tools/runtime_releases.py` reads that from the releases themselves, into releases.json. Each
release there lists the operators that differ from the release before it.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mmrewrite.core.environment import section
from mmrewrite.errors import ConfigError

TABLE = Path(__file__).with_suffix(".json")

# By "domain::Operator version", the dtypes of each type variable, with spaces between them. One
# that is not standard also has the names of its "inputs" and "attributes".
Kernels = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True, eq=False)
class Release:
    """A release such as "1.23", the latest opset that it opens, and its kernels."""

    version: str
    opset: int
    kernels: Kernels

    def has(self, operator: str) -> bool:
        """Say whether there is a kernel for any version of an operator."""
        return any(key.startswith(f"{operator} ") for key in self.kernels)


@functools.cache
def releases() -> dict[str, Release]:
    """Return the known releases by version, oldest first."""
    found, kernels = {}, dict[str, Mapping[str, str]]()
    for version, entry in json.loads(TABLE.read_text(encoding="utf-8")).items():
        merged = (kernels | entry["kernels"]).items()
        kernels = {key: value for key, value in merged if value is not None}
        found[version] = Release(version, entry["opset"], kernels)
    return found


def find_release(given: object) -> Release:
    """Return the release that `backend_config.runtime_version` names. A patch number is ignored."""
    known, key = list(releases()), "backend_config.runtime_version"
    match = re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", str(given))
    if not match or (isinstance(given, float) and len(match[2]) < 2):  # 1.30 has become 1.3
        raise ConfigError(f"{key} must be a version in quotes, as in '1.30', not {given!r}.")
    if (version := f"{match[1]}.{match[2]}") in known:
        return releases()[version]
    if _numbers(version) < _numbers(known[0]):
        raise ConfigError(
            f"{key} is {given}, and the oldest ONNX Runtime whose kernels are known is {known[0]}. "
            "For an older one, set backend_config.portable=True and a lower "
            "onnx_config.opset_version, and try the file there."
        )
    raise ConfigError(
        f"{key} is {given}, and the kernels of ONNX Runtime are known for {known[0]} to "
        f"{known[-1]}. Give {known[-1]}: later releases open its files too."
    )


@dataclass(frozen=True)
class Limits:
    """What a config keeps an ONNX file to: standard operators, and the kernels of one release."""

    portable: bool = False
    release: Release | None = None

    @classmethod
    def of(cls, settings: Mapping[str, object]) -> Limits:
        """Read `portable` and `runtime_version` from the keys of `backend_config`."""
        portable, version = settings.get("portable"), settings.get("runtime_version")
        if portable not in (None, True, False):
            raise ConfigError(f"backend_config.portable must be True or False, not {portable!r}.")
        return cls(bool(portable), None if version is None else find_release(version))

    @classmethod
    def in_config(cls, cfg: object) -> Limits:
        """Read them from a whole config, as a rule gets it."""
        given = section(cfg, "backend_config")
        own = {key: value for key, value in given.items() if value is not None}
        return cls.of({**section(given, "common_config"), **own})

    def allow(self, *operators: str, since: str | None = None) -> bool:
        """Say whether the file may hold these non-standard operators, as of release `since`."""
        if self.portable or self.release is None:
            return not self.portable
        is_recent = since is None or _numbers(self.release.version) >= _numbers(since)
        return is_recent and all(map(self.release.has, operators))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]


def operator_name(domain: str, op_type: str) -> str:
    """Return "Relu" for the default domain, and "com.microsoft::Gelu" for another."""
    return f"{domain}::{op_type}" if domain not in ("", "ai.onnx") else op_type


@functools.cache
def installed_kernels() -> Kernels:
    """Read the CPU kernels of the ONNX Runtime that is installed, if there is one."""
    if importlib.util.find_spec("onnxruntime") is None:
        return {}
    import onnx
    from onnxruntime.capi import onnxruntime_pybind11_state as runtime

    schemas: dict[str, list[runtime.schemadef.OpSchema]] = {}
    for schema in runtime.get_all_operator_schema():
        schemas.setdefault(operator_name(schema.domain, schema.name), []).append(schema)
    found: dict[str, dict[str, set[str]]] = {}
    for kernel in runtime.get_all_opkernel_def():
        name, (first, last) = operator_name(kernel.domain, kernel.op_name), kernel.version_range
        last = first if last == 2**31 - 1 else last  # an open range serves no later schema
        for schema in schemas.get(name, ()) if kernel.provider == "CPUExecutionProvider" else ():
            if first <= schema.since_version <= last:
                facts = found.setdefault(f"{name} {schema.since_version}", {})
                for variable, types in kernel.type_constraints.items():
                    tensors = (each[7:-1] for each in types if each.startswith("tensor("))
                    facts.setdefault(variable, set()).update(tensors)
                if not onnx.defs.has(schema.name, schema.domain):
                    facts["inputs"] = {each.name for each in schema.inputs}
                    facts["attributes"] = set(schema.attributes)
    return {
        key: {name: " ".join(sorted(words)) for name, words in sorted(facts.items())}
        for key, facts in sorted(found.items())
    }
