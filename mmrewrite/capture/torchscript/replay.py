"""Get graph rules into a traced file: the tracer runs the program that they edited."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from mmrewrite.capture.refusals import explaining
from mmrewrite.capture.torchscript import jit_trace
from mmrewrite.core.activation import Lowering, run_passes
from mmrewrite.core.selection import Binding
from mmrewrite.errors import ExportError, summarize
from mmrewrite.rewriters.interception import suspended
from mmrewrite.torch_compat import export_program

aten = torch.ops.aten


def rules_on_program(lowering: Lowering) -> list[Binding]:
    """The graph rules that edit a program, which the tracer doesn't make."""
    plan = lowering.activation.plan.bindings
    bindings = [each for registry in plan if registry.kind == "graph" for each in plan[registry]]
    chosen = (each for each in bindings if each.record.status in ("idle", "fired"))
    return [each for each in chosen if each.rule.options["on"] != "onnx"]


def edited_module(
    program: ExportedProgram | ExportError | None, lowering: Lowering
) -> torch.nn.Module | None:
    """Return the model as the graph rules leave it, or None if they change nothing."""
    if not (bindings := rules_on_program(lowering)):
        return None
    assert program is not None
    if isinstance(program, ExportError):
        for binding in bindings:
            reason = (
                f"it needs torch.export, which failed on this model ({summarize(program, 200)})"
            )
            binding.record.set_aside("skipped", reason)
        return None
    if passes := lowering.decomposed_passes:
        with explaining("An operator could not be decomposed", graph=program.graph_module):
            program = run_passes(passes, program.run_decompositions({}))
    return Replay(program) if any(each.record.calls for each in bindings) else None


class Replay(torch.nn.Module):
    """Runs a program so that the TorchScript tracer keeps its sizes dynamic."""

    def __init__(self, program: torch.export.ExportedProgram):
        super().__init__()
        module = export_program.runnable(program)
        self.program = torch.fx.GraphModule(module, module.graph)  # this one has an eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with suspended():  # the program holds the function rules already
            return tuple(_Interpreter(self.program).run(*tensors, enable_io_processing=False))


class _Interpreter(torch.fx.Interpreter):
    """The tracer's sizes are tensors. It follows them into `torch.zeros`, not into `aten.zeros`."""

    def run_node(self, node: torch.fx.Node) -> Any:
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if name.startswith(("_assert", "sym_constrain")):
            return None
        values = (each.meta.get("val") for each in node.all_input_nodes)
        takes_size = any(isinstance(value, torch.types.py_sym_types) for value in values)
        if node.op == "call_function" and (takes_size or name.startswith("sym_")):
            function = _FOR_SIZES.get(node.target) or jit_trace.python_binding(node.target)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return function(*args, **kwargs)
        return super().run_node(node)


def _slice(x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


def _tensor(number: Any) -> Any:
    return number if isinstance(number, torch.Tensor) else torch.tensor(number)


def _extreme(beats: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: torch.where(beats(_tensor(a), b), _tensor(a), _tensor(b))


_FOR_SIZES: dict[Any, Callable[..., Any]] = {
    aten.sym_size.int: lambda x, dim: x.size(dim),
    aten.sym_numel.default: lambda x: x.numel(),
    aten.slice.Tensor: _slice,
    aten.scalar_tensor.default: lambda n, dtype=None, **_: _tensor(n).to(dtype or torch.float32),
    torch.sym_float: lambda n: _tensor(n).double(),
    torch.sym_int: lambda n: _tensor(n).long(),
    torch.sym_max: _extreme(torch.gt),
    torch.sym_min: _extreme(torch.lt),
    torch.sym_sum: sum,
    math.trunc: lambda n: _tensor(n).long(),
    math.floor: lambda n: _tensor(n).floor().long(),
    math.ceil: lambda n: _tensor(n).ceil().long(),
}
