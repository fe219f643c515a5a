"""Write an ONNX model, for the backends that build from one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir as ir

# Above this, weights go into a file of their own. That file is written and read without a copy in
# memory, and has no limit of 2 GB.
INLINE_BYTES = 32 * 2**20


def save_onnx(model: ir.Model, folder: Path, stem: str) -> list[str]:
    """Write the model into `folder`, and return the names of its files."""
    import onnx_ir as ir

    weights = (
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    )
    files = [f"{stem}.onnx"]
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > INLINE_BYTES:
        files.append(f"{stem}.onnx.data")
    ir.save(model, folder / files[0], external_data=files[1] if len(files) > 1 else None)
    return files
