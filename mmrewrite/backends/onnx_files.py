"""What the backends that build from an ONNX model share."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

    from mmrewrite.backends.base import BuildOptions
    from mmrewrite.capture.captured import Captured
    from mmrewrite.capture.locations import Line

# Above this, weights go into a file of their own. That file is written and read without a copy in
# memory, and has no limit of 2 GB.
INLINE_BYTES = 32 * 2**20
# Protobuf reads no more than 2 GiB, of which some is left for the nodes.
SINGLE_FILE_BYTES = 2**31 - 32 * 2**20


def prepare_for_saving(model: ir.Model) -> None:
    """Take the user's source lines out of the model, and give it the lowest IR version."""
    from mmrewrite.capture.locations import keep_sources_out_of
    from mmrewrite.onnx.portability import lowest_ir_version

    keep_sources_out_of(model)
    model.ir_version = lowest_ir_version(model)


def save_onnx(model: ir.Model, folder: Path, stem: str, single_file: bool = False) -> list[str]:
    """Write the model into `folder`, and return the names of its files."""
    import onnx_ir as ir

    from mmrewrite.onnx.streaming import stream_tables, stream_transposed

    prepare_for_saving(model)
    weights = weights_of(model)
    tensors = [value.const_value for value in weights]
    files = [f"{stem}.onnx"]
    is_external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    if single_file and size <= SINGLE_FILE_BYTES:
        ir.external_data.load_to_model(model)
    elif is_external or size > INLINE_BYTES:
        files.append(f"{stem}.onnx.data")
        stream_transposed(weights)
        stream_tables(weights)
    ir.save(model, folder / files[0], external_data=files[1] if len(files) > 1 else None)
    return files


def notes_on(files: Sequence[str], options: BuildOptions) -> list[str]:
    """Say so if `save_onnx` was asked for a single file, and had to write two."""
    if not options.single_file or len(files) == 1:
        return []
    return [
        f"An ONNX file holds at most 2 GB, so the weights are in {files[1]}. "
        f"Keep that beside {files[0]}."
    ]


def weights_of(model: ir.Model) -> list[ir.Value]:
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
