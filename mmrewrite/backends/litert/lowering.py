"""What runs in the converter's process: litert-torch, and a first opening of its result."""

from __future__ import annotations

import operator
import re
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, qtyping
from torch.export import ExportedProgram
from torch.fx import Node

from mmrewrite.backends.litert import last_passes
from mmrewrite.torch_compat import litert_converter as converter

aten = torch.ops.aten

_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")

Origin = tuple[str, dict[str, Any]]  # an operator, and the `meta` that says where it is called


class _Refused(Exception):
    """Has a cause, and the nodes that it applies to."""


def lower(
    source: Path, target: Path, inputs: Sequence[str], outputs: Sequence[str], half: bool
) -> int | tuple[str, list[Origin]]:
    """Convert the program that is saved in `source`, and count its layers with int8 weights.

    If that fails, return the cause and the calls behind it.
    """
    origins: dict[str, Origin] = {}

    def before_lowering(program: ExportedProgram) -> None:
        _finish(program)
        origins.update(_name_tensors(program.graph, outputs))

    try:
        program = torch.export.load(source)
        content = converter.to_flatbuffer(program, inputs, outputs, before_lowering)
        target.write_bytes(_halved(content) if half else content)
        steps = _opened(target)
    except _Refused as error:
        return error.args[0], list(map(_origin, error.args[1]))
    except Exception as error:
        return str(error) or repr(error), _suspects(error, origins)
    return sum(step.kind in _LAYERS and step.dtypes[1] == "int8" for step in steps)


def _finish(program: ExportedProgram) -> None:
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if lacking := [node for node in calls if not _can_lower(node)]:
        raise _Refused("It has no lowering for these operators:", lacking)
    if too_wide := last_passes.narrow_to_32_bits(program):
        raise _Refused("LiteRT computes in 32 bits, and these have a wider constant:", too_wide)
    last_passes.keep_others_in_float(program.graph, converter.barrier)


def _can_lower(node: Node) -> bool:
    if node.target in _POOLS:  # the indices would all be 0
        return all(user.args[1] == 0 for user in node.users)
    return node.target is operator.getitem or converter.has_lowering(node.target)


def _name_tensors(graph: torch.fx.Graph, outputs: Sequence[str]) -> dict[str, Origin]:
    """Have a tensor named "NODE;" after each node fused into it. Return each name's origin."""
    origins = {node.name: _origin(node) for node in graph.nodes if node.op == "call_function"}
    results: Any = graph.output_node().args[0]
    for name, node in zip(reversed(outputs), reversed(results), strict=False):
        origins[f"{converter.SIGNATURE}_{name}_output"] = _origin(node)
    for node in graph.nodes:
        node.meta = {**node.meta, "nn_module_stack": {"": ("", node.name)}, "stack_trace": None}
    return origins


def _halved(content: bytes) -> bytes:
    """Store the weights of convolutions, linear layers and embeddings in 16 bits."""
    quantizer, everything = Quantizer(bytearray(content)), qtyping.TFLOperationName.ALL_SUPPORTED
    quantizer.add_weight_only_config(".*", everything, 16, algorithm_key="float_casting")
    return bytes(quantizer.quantize().quantized_model)


def _opened(path: Path) -> list[converter.Step]:
    """The converter also writes operators that have no kernel, or none for their dtype."""
    interpreter = Interpreter(str(path))
    steps = converter.steps_of(interpreter)
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:
        numbers = map(int, re.findall(r"Node number (\d+)", str(error)))
        error.add_note("".join(f"{name};" for n in numbers for name in steps[n].results))
        raise
    return steps


def _suspects(error: Exception, origins: dict[str, Origin]) -> list[Origin]:
    """MLIR and the runtime name the nodes. A pass in Python holds the one that it failed at."""
    text = " ".join([str(error), *getattr(error, "__notes__", ())])
    names = re.findall(r"([\w.]+);|While executing %(\w+)", text)
    if found := [origins[name] for pair in names for name in pair if name in origins]:
        return found
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    held = (value for frame in reversed(frames) for value in frame.f_locals.values())
    return [_origin(value) for value in held if isinstance(value, Node)][:1]


def _origin(node: Node) -> Origin:
    return str(node.target), {key: node.meta.get(key) for key in ("stack_trace", "nn_module_stack")}
