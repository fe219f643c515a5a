"""A capture's guards on sizes. Conversion drops these, so the check tests them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.printers import PythonPrinter

from mmrewrite.capture.locations import Line, current_line, is_asked_by_model
from mmrewrite.core.time_limits import check_deadline
from mmrewrite.runtime.axes import size_of, terms_of
from mmrewrite.runtime.signature import Sizes

Formula = Callable[[Sizes], Any]


@dataclass(frozen=True, eq=False)
class Assumption:
    """A condition on dynamic axes, such as `height % 7 == 0`, and the line that brought it in."""

    text: str
    axes: tuple[str, ...]
    holds: Callable[[Sizes], bool]
    line: Line | None = None
    is_branch: bool = False  # the model's own code asked, not an operator's shape function

    def __str__(self) -> str:
        return f"{self.text}, at {self.line}" if self.line else self.text


def locating_guards(origin: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `ShapeEnv._get_sloc`, so that each guard keeps the `line` and `is_branch` it came of."""

    def get_sloc(*args: Any, **kwargs: Any) -> Any:
        check_deadline()
        location = origin(*args, **kwargs)
        vars(location)["mmrewrite_source"] = current_line(), is_asked_by_model()
        return location

    return get_sloc


class SizeSymbols:
    """The symbols of one capture. `sizes` pairs each axis's name with what the model was given.

    A name that is not in `axes` is that of a sum of them.
    """

    def __init__(self, sizes: Sequence[tuple[str, Any]], axes: Collection[str]):
        nodes = [(name, size.node) for name, size in sizes if isinstance(size, torch.SymInt)]
        self.names = {str(node._expr): name for name, node in nodes}
        self._env = nodes[0][1].shape_env if nodes else None
        self.fixed = {name for name, node in nodes if node.expr.is_number and name in axes}
        self._terms = {s: [x] if x in axes else terms_of(x) for s, x in self.names.items()}

    def assumptions(self) -> Iterator[Assumption]:
        """Yield each guard and runtime assertion that is on the axes alone."""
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
                axes = tuple(sorted({name for symbol in symbols for name in self._terms[symbol]}))
                text = PythonPrinter().doprint(expression)
                text = re.sub(r"\bs\d+\b", lambda match: self._written(match[0]), text)
                source = getattr(location, "mmrewrite_source", ())
                yield Assumption(text, axes, self.formula(expression), *source)

    def _written(self, symbol: str) -> str:
        return f"({self.names[symbol]})" if self._terms[symbol][1:] else self.names[symbol]

    def formula(self, expression: Any) -> Formula:
        """Compile an expression, as substituting into it takes sympy a thousand times longer."""
        code = compile(PythonPrinter().doprint(expression), "<size formula>", "eval")
        names, functions = self.names, dict(symbolic_shapes.SYMPY_INTERP)
        return lambda sizes: eval(
            code, functions, {s: size_of(name, sizes) for s, name in names.items()}
        )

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

        def largest(sizes: Sizes) -> int:
            values = {n: formula(sizes) for n, formula in known.items()}
            counts = ([n if isinstance(n, int) else values.get(n, 1) for n in s] for s in varying)
            return max((math.prod(count) for count in counts), default=0)

        return largest
