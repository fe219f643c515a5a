"""Hand a program to litert-torch, and name the model's lines behind whatever it can't convert."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from mmrewrite.backends.converters import refusal
from mmrewrite.backends.litert.int8 import with_integer_layers
from mmrewrite.backends.litert.process import call_apart
from mmrewrite.backends.program_int8 import has_quantizers
from mmrewrite.backends.programs import report_integer_layers
from mmrewrite.capture.locations import line_of_meta, with_lines
from mmrewrite.core.progress import report_progress
from mmrewrite.core.quoting import quote
from mmrewrite.errors import ExportError
from mmrewrite.runtime.signature import Signature
from mmrewrite.torch_compat.fx_nodes import nodes_of

_LIBRARIES = (None, "aten", "prims", "quantized_decomposed", "higher_order")
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
_MLIR = re.compile(r"<unknown>:0: error: (loc\(.*?\): )?| that was explicitly marked.*?(?= : \()")


def convert(program: ExportedProgram, signature: Signature, path: Path, half: bool) -> None:
    """Write the file. With `half`, it has its weights in 16 bits."""
    _refuse_early(program)
    program, quantized = with_integer_layers(program) if has_quantizers(program) else (program, 0)
    report_progress("Converting to LiteRT")
    path, saved = path.absolute(), path.absolute().with_suffix(".pt2")
    with open(saved, "wb") as file:
        torch.export.save(program, file)
    names = [[spec.name for spec in specs] for specs in (signature.inputs, signature.outputs)]
    outcome = call_apart("mmrewrite.backends.litert.lowering:lower", saved, path, *names, half)
    saved.unlink()
    if not isinstance(outcome, int):
        raise _explained(*outcome)
    if quantized:
        report_integer_layers("LiteRT", outcome, quantized)


def output_dtypes(program: ExportedProgram) -> list[str]:
    """Name the dtypes of the program's results, which the file may have in fewer bits."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    results: Any = (values[str(name)] for name in program.graph_signature.user_outputs)
    return [str(result.dtype).removeprefix("torch.") for result in results]


def _refuse_early(program: ExportedProgram) -> None:
    nodes = nodes_of(program.graph_module)
    custom = [n for n in nodes if getattr(n.target, "namespace", None) not in _LIBRARIES]
    varying = [
        n for n in nodes if n.meta.get("unbacked_bindings") or str(n.target) in _CONTROL_FLOW
    ]
    for heading, found in (
        ("LiteRT has no sizes, numbers or branches that follow the data:", varying),
        ("LiteRT has no kernel for these operators:", custom),
    ):
        if found:
            raise refusal(heading, ((str(n.target), line_of_meta(n.meta)) for n in found), "litert")


def _explained(said: str, origins: Sequence[tuple[str, Any]]) -> ExportError:
    found = [(operator, line_of_meta(meta)) for operator, meta in origins]
    return ExportError(
        f"litert-torch can't convert the model. {quote(_MLIR.sub('', said))}{with_lines(found)}\n"
        "Compute that in another dtype or with other operators, in the model or in a rule with "
        'backend="litert".'
    )
