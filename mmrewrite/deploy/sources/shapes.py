"""`1x3x224x224` or `2x16:int64`: a seeded random tensor, if there is memory to run it."""

from __future__ import annotations

import contextlib
import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mmrewrite.errors import ConfigError, did_you_mean

DTYPES = (
    *("float32", "float16", "bfloat16", "float64", "complex64"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
)
_SEPARATOR = r"\s*[xX*,\N{MULTIPLICATION SIGN}]\s*"
_SHAPE = re.compile(rf"[(\[]?\s*([0-9]+(?:{_SEPARATOR}[0-9]+)*),?\s*[)\]]?(?::(\w+))?")
_NEARLY_A_SHAPE = re.compile(r"-?[0-9]+[xX]\S*|\S*[xX]-?[0-9]+[xX]\S*")
_MOST_AXES = 16
_COPIES = 4  # of the largest tensor that running, capturing and checking hold at once
_SMALL = 32 << 20  # bytes of input below which the model isn't sized up


@dataclass(frozen=True)
class Shape:
    sizes: tuple[int, ...]
    dtype: str | None = None

    def __str__(self) -> str:
        return "x".join(map(str, self.sizes))


def parse_shape(text: str) -> Shape | None:
    """Return None for text that isn't meant as a shape."""
    match = _SHAPE.fullmatch(text.strip())
    if not match:
        if _NEARLY_A_SHAPE.fullmatch(text.strip()):
            raise ConfigError(
                f"{text!r} is not a shape. Write whole sizes, as in 1x3x224x224, and let some vary "
                "with --dynamic-axes."
            )
        return None
    sizes = re.findall("[0-9]+", match[1])
    if len(sizes) > _MOST_AXES or any(len(size) > 15 for size in sizes):
        raise ConfigError(f"The shape {text[:60]} is too large for any memory.")
    if not all(map(int, sizes)):
        raise ConfigError(f"The shape {text} is empty. Every size must be at least 1.")
    if match[2] and match[2] not in DTYPES:
        hint = did_you_mean(match[2], DTYPES) or f" Use one of {', '.join(DTYPES)}."
        raise ConfigError(f"There is no dtype {match[2]!r}.{hint}")
    return Shape(tuple(map(int, sizes)), match[2])


def make_tensor(shape: Shape, module: torch.nn.Module, name: str, seed: int) -> torch.Tensor:
    """Fill `shape` with values that suit the parameter called `name`."""
    dtype = getattr(torch, shape.dtype) if shape.dtype else _likely_dtype(shape, module, name)
    require_memory(math.prod(shape.sizes) * dtype.itemsize, f"The shape {shape}")
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(shape.sizes, dtype=dtype, generator=generator)
    if name.endswith("attention_mask"):
        return torch.ones(shape.sizes, dtype=dtype)
    if name.endswith("position_ids"):
        return torch.arange(shape.sizes[-1], dtype=dtype).expand(shape.sizes).contiguous()
    if name.endswith("type_ids"):
        return torch.zeros(shape.sizes, dtype=dtype)
    tables = (t.num_embeddings for t in module.modules() if isinstance(t, torch.nn.Embedding))
    high = {torch.bool: 2, torch.uint8: 256}.get(dtype) or next(tables, 2)
    high = high if dtype is torch.bool else min(high, torch.iinfo(dtype).max + 1)
    return torch.randint(high, shape.sizes, generator=generator).to(dtype)


def _likely_dtype(shape: Shape, module: torch.nn.Module, name: str) -> torch.dtype:
    weighted = (layer for layer in module.modules() if list(layer.parameters(recurse=False)))
    looks_up = len(shape.sizes) <= 2 and isinstance(next(weighted, None), torch.nn.Embedding)
    if name.endswith(("_ids", "attention_mask")) or name in ("ids", "tokens") or looks_up:
        return torch.int64
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    return next(floats, torch.float32)


def require_memory(largest: int, what: str) -> None:
    needed, available = largest * _COPIES, _available_memory()
    if needed > available:
        raise ConfigError(
            f"{what} is too large for memory: exporting would take over {needed / 2**30:,.1f} GiB, "
            f"and {available / 2**30:,.1f} GiB is available. Export at a smaller size, and let "
            "the axes vary with --dynamic-axes."
        )


def require_memory_to_run(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Find the largest activation on the meta device, where nothing is allocated."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    if sum(tensor.nbytes for tensor in tensors) < _SMALL:
        return
    sizes = [0]

    class Measure(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            sizes.append(result.nbytes if isinstance(result, torch.Tensor) else 0)
            return result

    def meta(value: Any) -> Any:
        return value.to("meta") if isinstance(value, torch.Tensor) else value

    state = {name: meta(t) for name, t in (*module.named_parameters(), *module.named_buffers())}
    inputs = tuple(map(meta, args)), {name: meta(value) for name, value in kwargs.items()}
    # A model that reads values stops early here; what was seen until then still counts.
    with contextlib.suppress(Exception), torch.no_grad(), Measure():
        torch.func.functional_call(_shallow_copy(module), state, *inputs)
    require_memory(max(sizes), f"The shape {Shape(tuple(max(tensors, key=torch.numel).shape))}")


def _shallow_copy(module: torch.nn.Module) -> torch.nn.Module:
    """A model that caches what it computes must not keep meta tensors."""
    return copy.deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})


def _available_memory() -> int:
    import psutil

    limits = [psutil.virtual_memory().available]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # of a container
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)
