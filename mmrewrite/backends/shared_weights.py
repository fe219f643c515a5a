"""Store a weight once, however many of a deployment's ONNX models have it."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Container, Hashable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mmrewrite.backends.onnx_files import prepare_for_saving, save_onnx, weights_of

if TYPE_CHECKING:
    import onnx_ir as ir

_SMALL_BYTES = 1024  # such as a shape, which a runtime must find in the graph itself
_WORTH_SHARING = 0.01  # of the weights' size; for less, each file is left able to stand alone


def shared_name(precision: str, suffix: str) -> str:
    """Return the name of the file that the functions of one precision share."""
    return f"weights{'' if precision == 'fp32' else f'-{precision}'}{suffix}"


def equal_weights(models: Iterable[ir.Model]) -> list[list[ir.Value]]:
    """Group the models' weights by content, or return nothing if sharing would save too little.

    A weight that is another's transpose is replaced by that one and a Transpose, which runtimes
    fold on loading. A linear layer's is transposed for some inputs only, and an embedding never.
    """
    alike: dict[Hashable, list[tuple[ir.Value, bool]]] = {}
    tensors: dict[Hashable, ir.TensorProtocol] = {}
    for value in (value for model in models for value in weights_of(model)):
        if (tensor := value.const_value) is not None and tensor.nbytes > _SMALL_BYTES:
            key, is_transposed = _key_of(tensor, tensors)
            alike.setdefault(key, []).append((value, is_transposed))
            tensors.setdefault(key, tensor)
    once = sum(tensor.nbytes for tensor in tensors.values())
    if sum(tensors[key].nbytes * len(alike[key]) for key in alike) <= (1 + _WORTH_SHARING) * once:
        return []
    return [
        [_behind_transpose(value, tensors[key]) if turned else value for value, turned in values]
        for key, values in alike.items()
    ]


def save_together(
    models: Mapping[str, ir.Model], folder: Path, precision: str
) -> dict[str, list[str]]:
    """Write each model under its name. If they share weights, one file holds each weight once."""
    import onnx_ir as ir

    if not (groups := equal_weights(models.values())):
        return {name: save_onnx(model, folder, name) for name, model in models.items()}
    shared = shared_name(precision, ".data")
    tensors = [tensor for first, *_ in groups if (tensor := first.const_value) is not None]
    stored = ir.external_data.convert_tensors_to_external(tensors, folder, shared)
    for values, tensor in zip(groups, stored, strict=True):
        for value in values:
            value.const_value = copy.copy(tensor)  # a tensor is saved under its value's name
    for name, model in models.items():
        prepare_for_saving(model)
        ir.save(model, folder / f"{name}.onnx")
    return {name: [f"{name}.onnx", shared] for name in models}


def _key_of(tensor: ir.TensorProtocol, known: Container[Hashable]) -> tuple[Hashable, bool]:
    """Identify a weight by its content, or as the transpose of a `known` float matrix."""
    shape = tuple(tensor.shape.numpy())
    key = tensor.dtype, shape, hashlib.sha256(tensor.tobytes()).digest()
    if key not in known and len(shape) == 2 and tensor.dtype.name in ("FLOAT", "FLOAT16", "DOUBLE"):
        turned = tensor.dtype, shape[::-1], hashlib.sha256(tensor.numpy().T.tobytes()).digest()
        if turned in known:
            return turned, True
    return key, False


def _behind_transpose(value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
    """Make `value` the transpose of a new weight that holds `tensor`, and return that weight."""
    import onnx_ir as ir

    graph, name = value.graph, f"{value.name}.T"
    assert isinstance(graph, ir.Graph) and value.name
    weight = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=ir.Tensor(tensor.numpy()))
    del graph.initializers[value.name]
    graph.initializers.add(weight)
    value.const_value = None
    node = ir.Node("", "Transpose", [weight], outputs=[value], name=f"node_{name}")
    graph.insert_before(graph[0], node) if len(graph) else graph.append(node)
    return weight
