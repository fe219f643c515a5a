"""Find the first line or operator at which two forms of a model part ways."""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from mmrewrite.backends import DEFAULT_BACKEND
from mmrewrite.backends.base import Artifact, get_backend
from mmrewrite.backends.onnx_files import save_onnx
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.locations import Line, current_line, is_library, line_of_meta
from mmrewrite.capture.signature import to_file
from mmrewrite.checking.reference import Reference, Tensors, seed_generators
from mmrewrite.checking.runtime_process import Runtime
from mmrewrite.comparison import compare_roughly, tolerance_for
from mmrewrite.core.time_limits import check_deadline
from mmrewrite.onnx.graph_context import RULE_KEY
from mmrewrite.rewriters.context import RewriterContext
from mmrewrite.source import original_location
from mmrewrite.torch_compat.export_program import runnable
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.gpus import raising_on_bad_indices
from mmrewrite.torch_compat.watching import Call, dense_tensors


class Divergence(NamedTuple):
    what: str
    line: Line | None
    operator: str = ""
    rule: str | None = None  # that emitted the operator's nodes


class _ValueKeeper(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule):
        super().__init__(module)
        self.values: dict[torch.fx.Node, torch.Tensor] = {}
        self.running: torch.fx.Node | None = None

    def run_node(self, node: torch.fx.Node) -> Any:
        self.running = node
        value = super().run_node(node)
        self.running = None
        if node.op == "call_function" and torch.is_tensor(value):
            self.values[node] = to_file(value).to("cpu", copy=True)
        return value


def run_program(program: ExportedProgram, tensors: Tensors) -> list[torch.Tensor]:
    with torch.no_grad(), raising_on_bad_indices():
        return [out.cpu() for out in runnable(program)(*(to_file(t).clone() for t in tensors))]


def _values(
    program: ExportedProgram, tensors: Tensors
) -> tuple[dict[torch.fx.Node, torch.Tensor], torch.fx.Node | None]:
    """Run the program as far as it goes. Return its values, and the node that raised, if any."""
    keeper = _ValueKeeper(runnable(program))
    seed_generators(0)  # as the reference does
    with torch.no_grad(), raising_on_bad_indices(), contextlib.suppress(Exception):
        keeper.run(*(to_file(tensor).clone() for tensor in tensors))
    return keeper.values, keeper.running


def agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    return not compare_roughly(expected, actual, tolerance_for(expected.dtype) / 4).problem


def at_node(node: torch.fx.Node, rule: str | None = None) -> Divergence:
    """Name the operator that gives a node's value, and its line."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    name = str(source.target)
    return Divergence(f"the operator {name}", line_of_meta(node.meta), name, rule)


def first_draw(program: ExportedProgram) -> Divergence | None:
    """Find the first operator that draws random numbers."""
    nodes, seeded = nodes_of(program.graph_module), torch.Tag.nondeterministic_seeded
    return next((at_node(n) for n in nodes if seeded in getattr(n.target, "tags", ())), None)


def in_capture(
    reference: Reference, rules: RewriterContext, program: ExportedProgram, tensors: Tensors
) -> Divergence | None:
    """Find the first line whose result in the program is not the model's, or at which that fails.

    Rules add values of their own. So a line differs only if neither its last value in the program
    nor its last in the model comes up on the other side.
    """
    eager = _values_by_line(reference, rules, tensors)
    everywhere = [value for results in eager.values() for value in results]
    values, failed = _values(program, tensors)
    captured: dict[Line | None, list[torch.Tensor]] = {}
    for node, value in values.items():
        captured.setdefault(line_of_meta(node.meta), []).append(value)
    # Lines with a new value that can't be compared. They count if nothing right comes after them.
    unpaired: Line | None = None
    outside_torch: Line | None = None
    runs = itertools.groupby(values, lambda node: line_of_meta(node.meta))
    for line, nodes in runs if reference.takes_modes else ():
        check_deadline()
        *_, last = nodes
        if line is None:
            continue
        if line not in eager or _ends_a_block(last):
            unpaired = unpaired or (None if _is_among(values[last], everywhere) else line)
        elif not eager[line]:
            outside_torch = outside_torch if _is_among(values[last], everywhere) else line
        elif _is_among(values[last], eager[line]) or _is_among(eager[line][-1], captured[line]):
            unpaired = outside_torch = None
        else:
            return _in_module(reference.model, unpaired or line)
    found = line_of_meta(failed.meta) if failed else unpaired or outside_torch
    return _in_module(reference.model, found) if found else None


def _ends_a_block(node: torch.fx.Node) -> bool:
    """Whether a node is a result of a branch or a loop."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else None
    return source is not None and getattr(source.target, "namespace", "") != "aten"


def _is_among(value: torch.Tensor, others: Sequence[torch.Tensor]) -> bool:
    alike = (x for x in others if (x.shape, x.dtype) == (value.shape, value.dtype))
    return any(agree(other, value) for other in alike)


def _values_by_line(
    reference: Reference, rules: RewriterContext, tensors: Tensors
) -> dict[Line | None, list[torch.Tensor]]:
    """Run the model, and return the results of each line that runs. An operator's first is last."""
    found: dict[Line | None, list[torch.Tensor]] = {None: [to_file(t).cpu() for t in tensors]}

    def record(call: Call) -> object:
        result = call.run()
        kept = [to_file(each).to("cpu", copy=True) for each in reversed(dense_tensors(result))]
        found.setdefault(current_line(), []).extend(kept)
        return result

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if is_library(frame.f_code.co_filename):
            return None
        found.setdefault(Line(*original_location(frame.f_code.co_filename, frame.f_lineno)), [])
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        reference.attempt(tensors, through=record, rules=rules, limited=False)
    finally:
        sys.settrace(previous)
    return found


def _in_module(model: torch.nn.Module, line: Line) -> Divergence:
    module = dict(model.named_modules()).get(line.module) if line.module else None
    if module is None:
        return Divergence("the model's own forward", line)
    return Divergence(f"the submodule {line.module} ({type(module).__name__})", line)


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
        for node, expected, name in _counterparts(captured, _values(captured.program, tensors)[0])
        if name in by_name and by_name[name].dtype not in (None, ir.DataType.BFLOAT16)
    ]
    watched = list(dict.fromkeys(value for _, _, value in pairs))
    model.graph.outputs.clear()
    model.graph.outputs.extend(watched)
    actual = dict(zip(watched, run_unoptimized(model, tensors), strict=True))
    for node, expected, value in pairs:
        if not agree(expected, actual[value]):
            rule = producer.metadata_props.get(RULE_KEY) if (producer := value.producer()) else None
            return at_node(node, rule)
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
