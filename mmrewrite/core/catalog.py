"""The backends that are known by name, whether or not their code has been imported."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class BackendEntry:
    """`implementation` is the backend's class, or its dotted name so that it loads on use."""

    name: str
    ir: str
    implementation: type | str


BACKENDS: dict[str, BackendEntry] = {}
