"""Write a graph as Python. What is printed is what runs, less its messages and `del`s."""

from __future__ import annotations

import builtins
import itertools
import keyword
import linecache
import math
import operator
import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx

from mmrewrite.graph import runtime
from mmrewrite.graph.effects import outputs_of, stale_reads
from mmrewrite.graph.layout import TreeSpec
from mmrewrite.graph.naming import dotted_name
from mmrewrite.graph.sources import LocalSource, rebased

_INFIX = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/",
    operator.floordiv: "//", operator.mod: "%", operator.eq: "==", operator.ne: "!=",
    operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
_counter = itertools.count()

Observer = Callable[[fx.Node, Any], None]
Watching = tuple[tuple[Collection[fx.Node], Observer], ...]


class Code:
    """`forward(self, *inputs)`, which returns the flat outputs, and shows observers their nodes."""

    def __init__(self, graph: fx.Graph, watching: Watching = ()):
        self.graph, self.watching = graph, watching
        self.names: dict[str, Any] = {"torch": torch}
        self._known: dict[int, str] = {}
        self._taken = {node.name for node in graph.nodes} | {"self", "torch"}
        self._copies: dict[fx.Node, dict[fx.Node, str]] = defaultdict(dict)
        for value, reader in stale_reads(graph):
            self._copies[value][reader] = self._fresh(f"{value.name}_copy")
        self._reader: fx.Node = graph.output_node()
        self._runs = False

    def text(self) -> str:
        return "\n".join(line for line, _ in self._lines())

    def function(self) -> Callable[..., Any]:
        """Compile the code, under a file name by which tracebacks show it."""
        self._runs = True
        lines = self._lines()
        text, filename = "".join(f"{line}\n" for line, _ in lines), f"<traced {next(_counter)}>"
        origins = {number: where for number, (_, where) in enumerate(lines, 1)}
        scope = {**self.names, "__name__": "traced", "__origins__": origins}
        exec(compile(text, filename, "exec"), scope)
        function: Callable[..., Any] = scope.pop("forward")
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        weakref.finalize(function, linecache.cache.pop, filename, None)
        return function

    def _lines(self) -> list[tuple[str, str | None]]:
        inputs = [node.name for node in self.graph.find_nodes(op="placeholder")]
        lines: list[tuple[str, str | None]] = [
            (f"def forward({', '.join(['self', *inputs])}):", None)
        ]
        last_uses, context = self._last_uses() if self._runs else {}, ()
        for node in self.graph.nodes:
            self._reader, where = node, node.meta.get("location")
            statements = [*self._statements(node), *self._afterwards(node)]
            if not statements:
                continue
            before, context = context, node.meta.get("context", ())
            if context and context != before:
                lines.append((f"    with {', '.join(map(self._call_of, context))}:", where))
            if node in last_uses:
                statements[-1] += f"; del {', '.join(last_uses[node])}"
            if note := _describe(node):
                statements[0] += f"  # {note}"
            lines += [("    " * (2 if context else 1) + line, where) for line in statements]
        return lines

    def _last_uses(self) -> dict[fx.Node, list[str]]:
        last = {item: node for node in self.graph.nodes for item in node.all_input_nodes}
        freed = defaultdict(list)
        for item, node in last.items():
            if node.op != "output" and not _is_flag(item):
                freed[node].append(item.name)
        return freed

    def _statements(self, node: fx.Node) -> list[str]:
        if node.op == "placeholder" or _is_flag(node):
            return []
        if node.op == "output":
            return [f"return {self._value(list(outputs_of(node.graph)))}"]
        if node.op == "call_method" and node.target == "__setitem__":
            owner, index, value = node.args
            store = f"{self._value(owner)}[{self._index(index)}] = {self._value(value)}"
            return [store, f"{node.name} = None"] if node.users else [store]
        if node.meta.get("kind") == "nothing" and not node.users:
            return [self._expression(node)]
        return [f"{node.name} = {self._expression(node)}"]

    def _afterwards(self, node: fx.Node) -> list[str]:
        lines = [f"{name} = {node.name}.clone()" for name in self._copies.get(node, {}).values()]
        if "length" in node.meta and self._runs:
            what = f"the number of results at {node.meta['location']}"
            lines.append(
                self._call(runtime.assume, (_Text(f"len({node.name})"), node.meta["length"], what))
            )
        for watched, observe in self.watching:
            if node in watched and node.op != "output" and node.meta.get("kind") != "nothing":
                lines.append(f"{self._global(observe)}({self._global(node)}, {self._value(node)})")
        return lines

    def _expression(self, node: fx.Node) -> str:
        args: tuple[Any, ...] = node.args
        target = node.target
        if node.op == "get_attr":
            return self._attribute("self", str(target))
        if node.op == "call_method":
            owner = self._value(args[0])
            if target == "__getitem__":
                return f"{owner}[{self._index(args[1])}]"
            callee = owner if target == "__call__" else f"{owner}.{target}"
            return f"{callee}({self._arguments(args[1:], node.kwargs)})"
        if target is runtime.pick:
            return str(rebased(args[1], LocalSource(args[0].name)))
        if target is runtime.updated:
            return self._value(args[0])
        if target is runtime.assume and not self._runs:
            return self._call(target, args[:2])
        if target is getattr:
            return f"{self._value(args[0])}.{args[1]}"
        if target in _INFIX:
            return f"{self._value(args[0])} {_INFIX[target]} {self._value(args[1])}"
        return self._call(target, args, node.kwargs)

    def _attribute(self, owner: str, path: str) -> str:
        for name in filter(None, path.split(".")):
            plain = name.isidentifier() and not keyword.iskeyword(name)
            owner = f"{owner}.{name}" if plain else f"getattr({owner}, {name!r})"
        return owner

    def _call_of(self, context: tuple[Any, ...]) -> str:
        kind, *args = context
        makers = {"no_grad": torch.no_grad, "autocast": torch.autocast}
        return self._call(makers.get(kind, runtime.already_applied), tuple(args))

    def _call(self, function: Any, args: Any, kwargs: Any = None) -> str:
        name = dotted_name(function) or ""
        if name.startswith("torch.nn.functional."):
            name = f"{self._global(torch.nn.functional, 'F')}.{name.rpartition('.')[2]}"
        elif not name.startswith("torch."):
            name = self._global(function)
        return f"{name}({self._arguments(args, kwargs or {})})"

    def _arguments(self, args: Any, kwargs: Any) -> str:
        named = [
            f"{key}={self._value(item)}"
            if key.isidentifier() and not keyword.iskeyword(key)
            else f"**{{{key!r}: {self._value(item)}}}"
            for key, item in kwargs.items()
        ]
        return ", ".join([*map(self._value, args), *named])

    def _index(self, index: Any) -> str:
        def one(item: Any) -> str:
            if not isinstance(item, slice):
                return self._value(item)
            parts = (item.start, item.stop, item.step)[: 2 if item.step is None else 3]
            return ":".join("" if part is None else self._value(part) for part in parts)

        return ", ".join(map(one, index)) if type(index) is tuple and len(index) > 1 else one(index)

    def _value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if _is_flag(value):
                return self._attribute("self", str(value.target))
            return str(self._copies.get(value, {}).get(self._reader, value.name))
        if isinstance(value, _Text):
            return value
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self._value, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, dict):
            pairs = (f"{self._value(key)}: {self._value(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, slice):
            return f"slice({self._arguments((value.start, value.stop, value.step), {})})"
        return self._literal(value)

    def _literal(self, value: Any) -> str:
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return repr(value)
        if isinstance(value, torch.device):
            return f"torch.device('{value}')"
        return "..." if value is Ellipsis else self._global(value)

    def _global(self, value: Any, name: str | None = None) -> str:
        if id(value) not in self._known:
            owner = getattr(value, "__self__", None)
            kind = value.kind if isinstance(value, TreeSpec) else type(value)
            name = name or getattr(value, "__name__", None) or f"a_{kind.__name__}"  # type: ignore[union-attr]
            name = f"{owner.__name__}_{name}" if isinstance(owner, type) else name
            if getattr(builtins, name, None) is not value:
                name = self._fresh(name if name.isidentifier() else "function")
            self._known[id(value)], self.names[name] = name, value
        return self._known[id(value)]

    def _fresh(self, stem: str) -> str:
        name, count = stem, len(self._taken)
        while (
            name in self._taken
            or hasattr(builtins, name)
            or keyword.iskeyword(name)
            or name == "forward"
        ):
            name, count = f"{stem}_{count}", count + 1
        self._taken.add(name)
        return name


def statement_of(node: fx.Node) -> str:
    """Write one operation, in a time that doesn't depend on its graph."""
    empty = fx.Graph()
    empty.output([])
    return "; ".join(Code(empty)._statements(node)) or f"self.{node.target}"


class _Text(str):
    """Code, where a value is expected."""


def _is_flag(node: fx.Node) -> bool:
    """A training flag is read where it is used, so that tracing this code again sees the use."""
    return node.op == "get_attr" and node.meta.get("kind") == "flag"


def _describe(node: fx.Node) -> str:
    meta, parts = node.meta, []
    if meta.get("kind") == "tensor":
        parts.append(f"{str(meta['dtype']).removeprefix('torch.')}{list(meta['shape'])}")
    if "source" in meta:
        parts.append(str(meta["source"]))
    elif node.op != "get_attr" and meta.get("location"):
        parts.append(os.path.basename(meta["location"]))
    return " ".join(", ".join(parts).split())
