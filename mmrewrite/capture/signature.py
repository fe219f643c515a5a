"""Work out a signature from a model's example and result, and hold tensors as files do."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mmrewrite.capture.inputs import Inputs, parameters_of, positional_names
from mmrewrite.capture.structure import Flattener, Path
from mmrewrite.errors import ConfigError, ExportError, did_you_mean
from mmrewrite.runtime.axes import Axis, read_axes, terms_of
from mmrewrite.runtime.signature import Signature, TensorSpec
from mmrewrite.runtime.structure import Layout, constant


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def to_file(tensor: torch.Tensor) -> torch.Tensor:
    """In a file, complex tensors have a last axis of 2, and bfloat16 is float32 for NumPy."""
    if tensor.is_nested:
        raise ExportError(
            "A nested tensor can't be an input or an output of a file.\n"
            "Take or return its values() and offsets(), and call nested_tensor_from_jagged in "
            "forward; or return to_padded_tensor()."
        )
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


def from_file(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype.is_complex:
        return torch.view_as_complex(tensor.contiguous())
    return tensor.to(dtype) if dtype is torch.bfloat16 else tensor


def to_array(tensor: torch.Tensor) -> np.ndarray:
    return np.asarray(to_file(tensor.detach()).numpy(force=True), order="C")


def flatten_result(result: Any) -> tuple[Layout, list[tuple[Path, torch.Tensor]]]:
    flattener = Flattener(results=True)
    return flattener.add(result), [(path, _as_tensor(leaf)) for path, leaf in flattener.leaves]


def describe_outputs(
    signature: Signature,
    result: Any,
    names: Sequence[str] = (),
    sizes: Sequence[tuple[str, Any]] = (),
) -> Signature:
    """Return `signature` with the outputs that `result` holds.

    `sizes` has each dynamic axis as the model got it, so that an output's axis gets the same name.
    If `signature` has state, `result` is a pair of the model's result and the next state.
    """
    result, state = result if signature.state else (result, ())
    axes = {str(size): axis for axis, size in sizes if isinstance(size, torch.SymInt)}

    def entry(size: Any) -> int | str | None:
        if isinstance(size, torch.SymInt):
            return axes.get(str(size))
        return size if isinstance(size, int) else None

    layout, leaves = flatten_result(result)
    if len(names) > len(leaves):
        raise ConfigError(
            f"output_names has {len(names)} names, and the model has {len(leaves)} outputs."
        )
    taken = {spec.name for spec in signature.inputs}
    if clash := taken.intersection(names):
        raise ConfigError(f"The output name {clash.pop()!r} is an input's. Rename one.")
    plain = [_output_name(path, layout) for path, _ in leaves]
    following = [f"next_state.{name}" for name in signature.state]
    final = [*_unique(names, plain, {*taken, *following}), *following]
    outputs = tuple(
        TensorSpec(name, name_of(t.dtype), tuple(map(entry, t.shape)))
        for name, t in zip(final, [*(t for _, t in leaves), *state], strict=True)
    )
    return dataclasses.replace(signature, outputs=outputs, result=layout)


def _as_tensor(leaf: Any) -> torch.Tensor:
    kinds = {torch.SymBool: torch.bool, torch.SymInt: torch.int64, torch.SymFloat: torch.float32}
    if type(leaf) in kinds:
        return torch.scalar_tensor(leaf, dtype=kinds[type(leaf)])
    return leaf if torch.is_tensor(leaf) else torch.tensor(leaf)


def _output_name(path: Path, layout: Layout) -> str:
    named = path and "tuple" not in layout and "list" not in layout
    return ".".join(path if named else ("output", *path))


def _unique(given: Sequence[str], plain: Sequence[str], taken: Collection[str]) -> list[str]:
    names, used = list(given), {*given, *taken}
    for name in plain[len(given) :]:
        candidates = (f"{name}_{number}" if number else name for number in range(len(used) + 2))
        names.append(next(found for found in candidates if found and found not in used))
        used.add(names[-1])
    return names


def describe_inputs(
    model: Any,
    example: Inputs,
    dynamic_axes: Any = None,
    names: Sequence[str] = (),
    output_names: Collection[str] = (),
) -> tuple[Signature, tuple[torch.Tensor, ...]]:
    """Return the input half of a signature, and the example's tensors in the file's order."""
    positional = positional_names(model, len(example.args))
    arguments = {**dict(zip(positional, example.args, strict=False)), **example.kwargs}
    flattener = Flattener(results=False)
    layouts = {name: flattener.add(value, (name,)) for name, value in arguments.items()}
    paths = [path for path, _ in flattener.leaves]
    tensors = tuple(tensor.detach() for _, tensor in flattener.leaves)
    if len(names) > len(tensors):
        raise ConfigError(
            f"input_names has {len(names)} names, and the example has {len(tensors)} tensors."
        )
    plain = [".".join(path) for path in paths]
    final = _unique(names, plain, ())
    by_name = _axes_by_name(dynamic_axes, positional[: len(example.args)], example.args)
    for key in by_name:
        known = [*final, *plain, *arguments]
        if key not in output_names and key not in known and not _is_prefix(key, plain):
            hint = did_you_mean(key, known) or f" The inputs are {', '.join(final)}."
            raise ConfigError(f"dynamic_axes names {key!r}, which is not an input.{hint}")
    declared = [
        read_axes(_entry_for(name, path, by_name), tensor.shape, name)
        for name, path, tensor in zip(final, plain, tensors, strict=True)
    ]
    specs = tuple(
        TensorSpec(
            name,
            name_of(t.dtype),
            tuple(axes[i].name if i in axes else n for i, n in enumerate(t.shape)),
        )
        for name, t, axes in zip(final, tensors, declared, strict=True)
    )
    defaults = {
        name: constant(parameter.default)
        for name, parameter in parameters_of(model).items()
        if name not in arguments and parameter.default is not parameter.empty
    }
    axes = _merge(declared, final, tensors)
    return Signature(specs, axes, layouts, tuple(positional), defaults), tensors


def _is_prefix(key: object, names: Sequence[str]) -> bool:
    return any(name.startswith(f"{key}.") for name in names)


def _axes_by_name(given: Any, names: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    if not isinstance(given, (list, tuple)) or len(given) > len(names):
        raise ConfigError(
            f"dynamic_axes must be a list with one entry for each of the {len(names)} positional "
            f"arguments, or a dict by input name, not {given!r}."
        )
    found: dict[str, Any] = {}
    for name, entry, value in zip(names, given, args, strict=False):
        _spread(name, entry, value, found)
    return found


def _spread(name: str, entry: Any, value: Any, found: dict[str, Any]) -> None:
    """An entry may mirror a nested argument; otherwise it holds for every tensor inside."""
    if isinstance(entry, Mapping) and entry and all(isinstance(key, str) for key in entry):
        inner = {} if torch.is_tensor(value) else entry
    elif isinstance(entry, (list, tuple)) and not any(type(item) is int for item in entry):
        inner = dict(enumerate(entry))
    else:
        inner = {}
    for key, item in inner.items():
        _spread(f"{name}.{key}", item, None, found)
    if entry and not inner:
        found[name] = entry


def _entry_for(name: str, path: str, by_name: Mapping[str, Any]) -> Any:
    steps = path.split(".")
    keys = (name, *(".".join(steps[:length]) for length in range(len(steps), 0, -1)))
    return next((by_name[key] for key in keys if key in by_name), None) or {}


def _merge(
    declared: Sequence[Mapping[int, Axis]], names: Sequence[str], tensors: Sequence[torch.Tensor]
) -> dict[str, Axis]:
    """Axes with one name are one axis, and the example must be within its range."""
    axes: dict[str, Axis] = {}
    seen: dict[str, tuple[str, int]] = {}
    for own, name, tensor in zip(declared, names, tensors, strict=True):
        for number, axis in sorted(own.items()):
            first, size = seen.setdefault(axis.name, (name, tensor.shape[number]))
            if size != tensor.shape[number]:
                raise ConfigError(
                    f"The axis {axis.name!r} has size {size} in {first} and {tensor.shape[number]} "
                    f"in {name}. Axes with one name have one size; rename one of them."
                )
            axes[axis.name] = axes.get(axis.name, axis).narrowed(axis)
    for name, (where, size) in seen.items():
        if size == 0 and axes[name].min is None:
            axes[name] = dataclasses.replace(axes[name], min=0)
        if not axes[name].allows(size):
            raise ConfigError(
                f"The example's {where} has {name}={size}, which is outside {axes[name]}. "
                "Give an example within the range, or widen it."
            )
    sizes = {name: size for name, (_, size) in seen.items()}
    return {name: axis for name, axis in axes.items() if not _is_sum(axis, sizes)}


def _is_sum(axis: Axis, sizes: Mapping[str, int]) -> bool:
    """Whether its name says that it is a sum of other axes, and the example bears that out."""
    terms = terms_of(axis.name)
    is_named_so = len(terms) > 1 and {*terms} <= sizes.keys() and not axis.bounds()
    return is_named_so and sizes[axis.name] == sum(sizes[term] for term in terms)
