"""What the backends that build from an ONNX model share."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from mmrewrite.capture.captured import Captured
    from mmrewrite.capture.locations import Line

# Above this, weights go into a file of their own. That file is written and read without a copy in
# memory, and has no limit of 2 GB.
INLINE_BYTES = 32 * 2**20
_SMALL_BYTES = 1024  # such as a shape, which a runtime must find in the graph itself
_WORTH_SHARING = 0.01  # of the weights' size; for less, each file is left able to stand alone


def save_onnx(model: ir.Model, folder: Path, stem: str) -> list[str]:
    """Write the model into `folder`, and return the names of its files."""
    import onnx_ir as ir

    from mmrewrite.capture.locations import keep_sources_out_of
    from mmrewrite.onnx.streaming import stream_tables, stream_transposed

    keep_sources_out_of(model)
    weights = _weights(model)
    tensors = [value.const_value for value in weights]
    files = [f"{stem}.onnx"]
    is_external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    if is_external or sum(tensor.nbytes for tensor in tensors if tensor is not None) > INLINE_BYTES:
        files.append(f"{stem}.onnx.data")
        stream_transposed(weights)
        stream_tables(weights)
    ir.save(model, folder / files[0], external_data=files[1] if len(files) > 1 else None)
    return files


def save_together(
    models: Mapping[str, ir.Model], folder: Path, precision: str
) -> dict[str, list[str]]:
    """Write each model under its name. If they share weights, one file holds each weight once."""
    import onnx_ir as ir

    from mmrewrite.capture.locations import keep_sources_out_of

    alike: dict[Hashable, list[ir.Value]] = {}
    tensors: dict[Hashable, ir.TensorProtocol] = {}
    for value in (value for model in models.values() for value in _weights(model)):
        if (tensor := value.const_value) is not None and tensor.nbytes > _SMALL_BYTES:
            key = tensor.dtype, str(tensor.shape), hashlib.sha256(tensor.tobytes()).digest()
            alike.setdefault(key, []).append(value)
            tensors.setdefault(key, tensor)
    once = sum(tensor.nbytes for tensor in tensors.values())
    if sum(tensors[key].nbytes * len(alike[key]) for key in alike) <= (1 + _WORTH_SHARING) * once:
        return {name: save_onnx(model, folder, name) for name, model in models.items()}
    shared = "weights.data" if precision == "fp32" else f"weights-{precision}.data"
    stored = ir.external_data.convert_tensors_to_external(list(tensors.values()), folder, shared)
    for values, tensor in zip(alike.values(), stored, strict=True):
        for value in values:
            value.const_value = copy.copy(tensor)  # a tensor is saved under its value's name
    for name, model in models.items():
        keep_sources_out_of(model)
        ir.save(model, folder / f"{name}.onnx")
    return {name: [f"{name}.onnx", shared] for name in models}


def _weights(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def leave_weights_on_disk(model: ir.Model, folder: Path, files: Sequence[str]) -> None:
    """Have a saved model read its weights from its files, so that folded ones can be freed."""
    import onnx_ir as ir

    for name in (name for name in files if f"{name}.data" in files):
        saved = ir.load(folder / name).graph.initializers
        for key in saved.keys() & model.graph.initializers.keys():
            if isinstance(weight := saved[key].const_value, ir.ExternalTensor):
                model.graph.initializers[key].const_value = weight


def onnx_at(captured: Captured, precision: str) -> ir.Model:
    """The model with its arithmetic at `precision`. INT8 is in the captured model already."""
    model = captured.onnx()
    if precision == "fp16":
        from mmrewrite.onnx.passes.half import convert_to_half

        convert_to_half(model)
    return model


def line_of(node: ir.Node | None) -> Line | None:
    """Return the model's line behind an ONNX node."""
    from mmrewrite.capture.locations import line_of_onnx_node

    return line_of_onnx_node(node) if node else None
