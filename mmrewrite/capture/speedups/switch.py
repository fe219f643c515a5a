"""The speed-ups to torch's export stages, and the switch that turns them off."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

from mmrewrite.capture.speedups import fast_stages
from mmrewrite.capture.speedups.fast_sizes import FastSizes
from mmrewrite.errors import ConfigError
from mmrewrite.rewriters.interception import apply_patch
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.patches import Kind, TorchPatch

VARIABLE = "MMREWRITE_SPEEDUPS"
SPEEDUPS = frozenset(patch for patch in TorchPatch if patch.kind is Kind.SPEEDUP)

_off: ContextVar[frozenset[TorchPatch]] = ContextVar("mmrewrite_speedups_off", default=frozenset())


@contextlib.contextmanager
def without_speedups(*only: TorchPatch) -> Iterator[None]:
    """Turn off all speed-ups, or `only` some, for the export stages that start in the block."""
    token = _off.set(_off.get() | frozenset(only or SPEEDUPS))
    try:
        yield
    finally:
        _off.reset(token)


def enabled_speedups() -> frozenset[TorchPatch]:
    """Return the speed-ups that neither `MMREWRITE_SPEEDUPS` nor `without_speedups` turns off."""
    value = os.environ.get(VARIABLE, "").strip()
    if value not in ("", "0", "1"):
        raise ConfigError(f"{VARIABLE} must be 0 (off) or 1 (on), not {value!r}.")
    return frozenset() if value == "0" else SPEEDUPS - _off.get()


@contextlib.contextmanager
def with_speedups(sizes: FastSizes, signature: Signature) -> Iterator[None]:
    """Apply the enabled speed-ups in a block. `sizes` is the cache that the stages share."""
    enabled = enabled_speedups()
    with contextlib.ExitStack() as undo:
        for patch, make in {**sizes.patches(), **fast_stages.patches(signature)}.items():
            if patch in enabled:
                apply_patch(undo, patch, make)
        yield
