"""Find the first submodule or operator at which two forms of a model part ways."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from mmrewrite.backends import DEFAULT_BACKEND
from mmrewrite.backends.base import Artifact, get_backend
from mmrewrite.backends.onnx_files import save_onnx
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.locations import Line, line_of_meta, module_of_meta
from mmrewrite.capture.signature import to_file
from mmrewrite.checking.reference import Reference, Tensors
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.comparison import compare_roughly, tolerance_for
from mmrewrite.onnx.graph_context import RULE_KEY
from mmrewrite.torch_compat.export_program import runnable
from mmrewrite.torch_compat.gpus import raising_on_bad_indices


class Divergence(NamedTuple):
    what: str
    line: Line | None
    operator: str = ""
    rule: str | None = None  # that emitted the operator's nodes


class _ValueKeeper(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule):
        super().__init__(module)
        self.values: dict[torch.fx.Node, torch.Tensor] = {}

    def run_node(self, node: torch.fx.Node) -> Any:
        value = super().run_node(node)
        if node.op == "call_function" and torch.is_tensor(value):
            self.values[node] = to_file(value).to("cpu", copy=True)
        return value


def run_program(program: ExportedProgram, tensors: Tensors) -> list[torch.Tensor]:
    with torch.no_grad(), raising_on_bad_indices():
        return [out.cpu() for out in runnable(program)(*(to_file(t).clone() for t in tensors))]


def _values(program: ExportedProgram, tensors: Tensors) -> dict[torch.fx.Node, torch.Tensor]:
    keeper = _ValueKeeper(runnable(program))
    # After an error, the values up to there still count.
    with torch.no_grad(), raising_on_bad_indices(), contextlib.suppress(Exception):
        keeper.run(*(to_file(tensor).clone() for tensor in tensors))
    return keeper.values


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    return not compare_roughly(expected, actual, tolerance_for(expected.dtype) / 4).problem


def in_capture(reference: Reference, program: ExportedProgram, tensors: Tensors) -> Divergence:
    """Find the first submodule to return something that its part of the program never computes."""
    values = _values(program, tensors)
    for path, module, output in _submodule_outputs(reference, tensors):
        inside = [node for node in values if f"{module_of_meta(node.meta)}.".startswith(f"{path}.")]
        if inside and not any(_agree(output, values[node]) for node in inside):
            line = line_of_meta(inside[-1].meta) or _definition(module)
            return Divergence(f"the submodule {path} ({type(module).__name__})", line)
    return Divergence("the model's own forward", _definition(reference.model))


def _submodule_outputs(
    reference: Reference, tensors: Tensors
) -> list[tuple[str, Any, torch.Tensor]]:
    outputs = []

    def record(path: str, module: torch.nn.Module, args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, (tuple, list)) and output else output
        if torch.is_tensor(output) and not any(output is arg for arg in args):
            outputs.append((path, module, to_file(output).to("cpu", copy=True)))

    with contextlib.ExitStack() as hooks:
        for path, module in list(reference.model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(functools.partial(record, path)))
        reference.run(tensors)
    return outputs


def _definition(module: torch.nn.Module) -> Line | None:
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    return code and Line(code.co_filename, code.co_firstlineno)


def run_unoptimized(model: ir.Model, tensors: Tensors) -> list[torch.Tensor]:
    """Run an ONNX model as it stands, with no rewriting by the runtime."""
    with tempfile.TemporaryDirectory() as name, Runtime(get_backend(DEFAULT_BACKEND)) as runtime:
        files = save_onnx(model, Path(name), "plain")
        runtime.open(Path(name), Artifact(files, {"optimize": False}))
        return runtime.run(tensors)[0]


def in_conversion(captured: Captured, tensors: Tensors) -> Divergence | None:
    """Find the first operator whose ONNX nodes give another value. The model is unoptimized."""
    model = captured.onnx()
    by_name = {value.name: value for node in model.graph for value in node.outputs}
    pairs = [
        (node, expected, by_name[name])
        for node, expected, name in _counterparts(captured, _values(captured.program, tensors))
        if name in by_name and by_name[name].dtype not in (None, ir.DataType.BFLOAT16)
    ]
    watched = list(dict.fromkeys(value for _, _, value in pairs))
    model.graph.outputs.clear()
    model.graph.outputs.extend(watched)
    actual = dict(zip(watched, run_unoptimized(model, tensors), strict=True))
    for node, expected, value in pairs:
        if not _agree(expected, actual[value]):
            source = node.all_input_nodes[0] if node.target is operator.getitem else node
            rule = producer.metadata_props.get(RULE_KEY) if (producer := value.producer()) else None
            name = str(source.target)
            return Divergence(f"the operator {name}", line_of_meta(node.meta), name, rule)
    return None


def _counterparts(
    captured: Captured, values: dict[torch.fx.Node, torch.Tensor]
) -> Iterator[tuple[torch.fx.Node, torch.Tensor, str]]:
    """Pair each captured node with the name of the last one that it was decomposed into."""
    last: dict[str, torch.fx.Node] = {}
    for node in captured.decomposed.graph.nodes:
        if torch.is_tensor(node.meta.get("val")):
            last.update(dict.fromkeys(_origins(node.meta.get("from_node", ())), node))
    for node, value in values.items():
        twin = last.get(node.name)
        if twin is not None and str(twin.meta["val"].shape) == str(node.meta["val"].shape):
            yield node, value, twin.name


def _origins(sources: Sequence[Any]) -> list[str]:
    return [source.name for source in sources]
