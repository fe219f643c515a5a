"""The backends that are known by name, whether or not their code has been imported."""

from __future__ import annotations

from dataclasses import dataclass

from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class BackendEntry:
    """`implementation` is the backend's class, or its dotted name so that it loads on use."""

    name: str
    ir: str
    implementation: type | str


BACKENDS: dict[str, BackendEntry] = {}


def backend_class(name: str) -> type:
    """Return the class of the named backend, whether or not its runtime is installed."""
    if name not in BACKENDS:
        hint = did_you_mean(name, BACKENDS) or f" Use one of {', '.join(BACKENDS)}."
        raise ConfigError(f"There is no backend {name!r}.{hint}")
    implementation = BACKENDS[name].implementation
    try:
        return find(implementation).value if isinstance(implementation, str) else implementation
    except TargetMissing as error:
        raise ConfigError(f"The backend {name!r} has rules but can't export: {error}") from error
