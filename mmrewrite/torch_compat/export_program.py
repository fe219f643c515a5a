"""Run `torch.export` as the ONNX exporter does, and read what it assumed about sizes."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config, recording, symbolic_shapes
from torch.onnx._internal.exporter import _capture_strategies, _flags
from torch.utils._sympy.printers import PythonPrinter

Function = Callable[..., Any]
Formula = Callable[[Mapping[str, int]], Any]

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GUARD_MACHINERY = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(symbolic_shapes.__file__) + os.sep + "sym",
    recording.__file__,
    torch.__file__,
)


def assume(condition: Any) -> None:
    """Tell the capture that a condition on sizes holds."""
    torch._check(condition)


def size_oblivious() -> contextlib.AbstractContextManager[None]:
    """Have operators treat a dynamic size as neither 0 nor 1, whatever it is in the example."""
    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def export_program(
    module: torch.nn.Module,
    tensors: Sequence[torch.Tensor],
    dynamic: Sequence[Sequence[int]],
    for_onnx: bool,
) -> ExportedProgram:
    """Capture `module(*tensors)`. A dynamic axis that becomes constant is left to the check."""
    dims = tuple(dict.fromkeys(numbers, torch.export.Dim.AUTO) for numbers in dynamic)
    shapes = (dims,) if any(dims) else None
    export = (
        _flags.set_onnx_exporting_flag(torch.export.export) if for_onnx else torch.export.export
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(size_oblivious())
        if for_onnx:
            stack.enter_context(_capture_strategies._patch_dynamic_shape_rnn_decompositions(shapes))
        return export(module, tuple(tensors), dynamic_shapes=shapes, strict=False)


def locating_guards(locate: Callable[[], Any], origin: Function) -> Function:
    """Wrap `ShapeEnv._get_sloc`, so that each guard keeps what `locate` gave when it was made."""

    def get_sloc(*args: Any, **kwargs: Any) -> Any:
        location = origin(*args, **kwargs)
        object.__setattr__(location, "mmrewrite_line", locate())
        object.__setattr__(location, "mmrewrite_is_branch", _asked_by_model())
        return location

    return get_sloc


def _asked_by_model() -> bool:
    """Whether the guard being made comes from the model's own code, and not from an operator's."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_GUARD_MACHINERY):
        frame = frame.f_back
    return bool(frame) and not frame.f_code.co_filename.startswith(_TORCH)


class SizeSymbols:
    """The symbols of one capture, by the names of their axes.

    `sizes` are what the model was given.
    """

    def __init__(self, sizes: Sequence[tuple[str, Any]]):
        nodes = [(name, size.node) for name, size in sizes if isinstance(size, torch.SymInt)]
        self.names = {str(node._expr): name for name, node in nodes}
        self._env = nodes[0][1].shape_env if nodes else None
        self.fixed = {name for name, node in nodes if node.expr.is_number}

    def guards(self) -> Iterator[tuple[str, tuple[str, ...], Formula, Any, bool]]:
        """Yield the fields of an `Assumption` for each condition on the axes alone."""
        if self._env is None:
            return
        found: list[tuple[Any, object]] = [(guard.expr, guard.sloc) for guard in self._env.guards]
        for asserts in self._env.deferred_runtime_asserts.values():
            found += [(item.expr, None) for item in asserts]
        seen = set()
        for expression, location in found:
            symbols = {str(symbol) for symbol in expression.free_symbols}
            if symbols and symbols <= self.names.keys() and expression not in seen:
                seen.add(expression)
                axes = tuple(sorted({self.names[symbol] for symbol in symbols}))
                text = PythonPrinter().doprint(expression)
                text = re.sub(r"\bs\d+\b", lambda match: self.names[match[0]], text)
                line = getattr(location, "mmrewrite_line", None)
                is_branch = getattr(location, "mmrewrite_is_branch", False)
                yield text, axes, self.formula(expression), line, is_branch

    def formula(self, expression: Any) -> Formula:
        """Compile an expression, as substituting into it takes sympy a thousand times longer."""
        code = compile(PythonPrinter().doprint(expression), "<size formula>", "eval")
        names, functions = self.names, dict(symbolic_shapes.SYMPY_INTERP)
        return lambda sizes: eval(code, functions, {s: sizes[name] for s, name in names.items()})

    def largest_value(self, program: ExportedProgram) -> Formula:
        """Return a formula for the number of elements in the largest value that varies in size."""
        shapes = {
            tuple(n.node.expr if isinstance(n, torch.SymInt) else n for n in value.shape)
            for node in program.graph.nodes
            if torch.is_tensor(value := node.meta.get("val"))
        }
        dims: set[Any] = {n for shape in shapes for n in shape if not isinstance(n, int)}
        known = {
            n: self.formula(n) for n in dims if set(map(str, n.free_symbols)) <= set(self.names)
        }
        varying = [shape for shape in shapes if any(n in known for n in shape)]

        def largest(sizes: Mapping[str, int]) -> int:
            values = {n: formula(sizes) for n, formula in known.items()}
            counts = ([n if isinstance(n, int) else values.get(n, 1) for n in s] for s in varying)
            return max((math.prod(count) for count in counts), default=0)

        return largest


def has_data_dependent_sizes(program: ExportedProgram) -> bool:
    """Whether any node makes a size or number that depends on data."""
    return any(node.meta.get("unbacked_bindings") for node in program.graph.nodes)


def runnable(program: ExportedProgram) -> torch.fx.GraphModule:
    """The program as a module that, like a file, runs at any size without testing its guards."""
    module = program.module(check_guards=False)
    module._forward_pre_hooks.clear()
    return module
