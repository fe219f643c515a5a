"""AOTInductor's compiler and loader."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch


def option_names() -> list[str]:
    """Return the names of Inductor's options."""
    from torch._inductor import list_options

    return list(list_options())


def compile_package(program: Any, path: str, options: Mapping[str, Any]) -> None:
    """Compile an exported program into a package at `path`."""
    from torch._inductor import aoti_compile_and_package

    from mmrewrite.torch_compat.export_program import (
        looping_over_time,
        recurs_at_any_length,
    )

    with looping_over_time() if recurs_at_any_length(program) else contextlib.nullcontext():
        aoti_compile_and_package(program, package_path=path, inductor_configs=dict(options))


def load_package(path: str, device_index: int) -> Callable[[list[torch.Tensor]], Any]:
    """Return a function on flat tensors. It needs none of the compiler, which is slow to import."""
    loader = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, device_index)
    return loader.boxed_run  # type: ignore[no-any-return]
