"""Write a TorchScript graph as a Python function, with one statement for each node.

The capture then treats it as any of the model's functions: sizes stay symbolic, and `if` and
`while` are converted at a graph break. Each line maps back to the source that was compiled.
"""

from __future__ import annotations

import contextlib
import hashlib
import keyword
import linecache
import math
import re
import weakref
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from mmrewrite.capture.locations import COMPILED_LINES, is_library
from mmrewrite.capture.sizes.derived_sizes import untraced
from mmrewrite.capture.torchscript.reading import primitives, spellings
from mmrewrite.torch_compat import script_graphs
from mmrewrite.torch_compat.script_graphs import Place, Type

if TYPE_CHECKING:
    from torch._C import Block, Graph, Node, Value

_ENDLESS = str(2**63 - 1)  # the trip count of a `while`
# The control flow that was converted for a function must find it again in the next attempt.
_functions = weakref.WeakValueDictionary[tuple[object, ...], FunctionType]()


def decompile(graph: Graph, name: str) -> FunctionType:
    """Return a function that computes what `graph` does. Equal graphs give the same function."""
    with untraced():
        writer = _Writer(graph, re.sub(r"\W", "_", name))
    text = "".join(f"{line}\n" for line, _ in writer.lines)
    places = [place for _, place in writer.lines]
    key = text, *places, *map(_identity, writer.constants.values())
    if (function := _functions.get(key)) is None:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:8]
        file = f"<scripted {writer.name} {digest}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        unknown = next(filter(None, places), Place(torch.__file__, 1))  # a call of a traced module
        COMPILED_LINES[file] = {n: _readable(p or unknown) for n, p in enumerate(places, 1)}
        scope = {"__name__": "scripted", "torch": torch, "math": math, "script": primitives}
        scope |= writer.constants
        exec(compile(text, file, "exec"), scope)
        function = _functions[key] = scope[writer.name]  # type: ignore[assignment]
    assert function is not None
    return function


def _identity(constant: object) -> object:
    by_object = isinstance(constant, (torch.Tensor, torch.ScriptObject, FunctionType))
    if isinstance(constant, (list, tuple)):
        return tuple(map(_identity, constant))
    if isinstance(constant, dict):
        return _identity(list(constant.items()))
    return id(constant) if by_object else repr(constant)


def _readable(place: Place) -> tuple[str, int]:
    """The file of a loaded module may be gone or changed. Then quote the text that was saved."""
    if not place.text or linecache.getline(place.file, place.number).strip() == place.text:
        return place.file, place.number
    file = place.file if is_library(place.file) else f"{place.file} (as it was scripted)"
    if file != place.file:
        lines = linecache.cache.setdefault(file, (0, None, [], file))[2]  # type: ignore[misc]
        lines += ["\n"] * (place.number - len(lines))
        lines[place.number - 1] = f"{place.text}\n"
    return file, place.number


def _place_of(node: Node) -> Place | None:
    """A traced node has a whole stack, which goes on past the tracer into its caller."""
    inside = []
    for place in script_graphs.places_of(node):
        if re.search(r"torch[/\\]jit[/\\]_trace\.py$", place.file):
            break
        inside.append(place)
    return next((p for p in inside if not is_library(p.file)), inside[0] if inside else None)


class _Writer:
    def __init__(self, graph: Graph, name: str):
        self.name = name if name == "forward" else f"{name}_"
        self.lines: list[tuple[str, Place | None]] = []
        self.constants: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._variables = self._depth = 0
        self._place: Place | None = None
        with self._under(f"def {self.name}({', '.join(self._declare(graph.inputs()))}):"):
            if self._block(graph):
                self._write(f"return {', '.join(self._read(graph.outputs())) or None}")

    def _write(self, line: str) -> None:
        self.lines.append(("    " * self._depth + line, self._place))

    @contextlib.contextmanager
    def _under(self, head: str) -> Iterator[None]:
        self._write(head)
        self._depth, start, place = self._depth + 1, len(self.lines), self._place
        yield
        if len(self.lines) == start:
            self._write("pass")
        self._depth, self._place = self._depth - 1, place

    def _fresh(self, hint: str) -> str:
        self._variables += 1
        return f"{re.sub(r'[^A-Za-z_]', '', hint) or 'v'}_{self._variables}"

    def _declare(self, values: Any) -> list[str]:
        values = list(values)
        self._names |= {value.unique(): self._fresh(value.debugName()) for value in values}
        return self._read(values)

    def _read(self, values: Any) -> list[str]:
        return [self._names[value.unique()] for value in values]

    def _assign(self, targets: Sequence[str], sources: Sequence[str]) -> None:
        if pairs := [pair for pair in zip(targets, sources, strict=True) if pair[0] != pair[1]]:
            self._write(" = ".join(", ".join(side) for side in zip(*pairs, strict=True)))

    def _literal(self, value: object) -> str:
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if value is None or isinstance(value, (bool, int, float, str)):
            return f"({value!r})" if repr(value).startswith("-") else repr(value)
        if type(value) is list:
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, torch.Tensor) and value.dtype is torch.int64 and not value.ndim:
            return f"script.size_as_tensor({value.item()})"
        name = f"CONSTANT_{len(self.constants)}"
        self.constants[name] = value
        return name

    def _block(self, block: Block | Graph) -> bool:
        """Write a block's nodes. Return False if it ends by raising an error."""
        for node in block.nodes():
            name = node.kind().partition("::")[2]
            if name in ("Constant", "Uninitialized"):
                self._names[node.output().unique()] = self._constant(node.output())
                continue
            self._place = _place_of(node) or self._place
            if name == "RaiseException":
                self._write(f"raise RuntimeError({self._read(node.inputs())[0]})")
                return False
            if name in ("If", "Loop"):
                (self._if if name == "If" else self._loop)(node)
            elif name in spellings.IN_PLACE and _is_container(next(node.inputs())):
                given = self._read(node.inputs())
                self._write(spellings.IN_PLACE[name].format(*given))
                self._names |= {value.unique(): given[0] for value in node.outputs()}
            elif name == "SetAttr":
                self._write(f"{self._attribute(node)} = {self._read(node.inputs())[1]}")
            else:
                value, targets = self._expression(node, name), self._declare(node.outputs())
                unpacks = "," * (len(targets) == 1 and name.endswith(("Unpack", "Chunk")))
                self._write(f"{', '.join(targets)}{unpacks} = {value}" if targets else value)
        return True

    def _constant(self, value: Value) -> str:
        if value.node().kind() == "prim::Uninitialized":
            return _placeholder(value.type())
        text = "" if value.type().kind() == "FunctionType" else self._literal(value.toIValue())
        if text.startswith("[") and len(value.uses()) > 1:  # it is one list, whoever changes it
            self._write(f"{(name := self._fresh(''))} = {text}")
            return name
        return text

    def _if(self, node: Node) -> None:
        (test,), results = self._read(node.inputs()), self._declare(node.outputs())
        for head, block in zip((f"if {test}:", "else:"), node.blocks(), strict=True):
            with self._under(head):
                if self._block(block):
                    self._assign(results, self._read(block.outputs()))

    def _loop(self, node: Node) -> None:
        (body,), (count, first_test, *initial) = node.blocks(), self._read(node.inputs())
        index, *carried = self._declare(body.inputs())
        self._names |= {v.unique(): name for v, name in zip(node.outputs(), carried, strict=True)}
        self._assign(carried, initial)
        again: Any = next(body.outputs())
        is_for = first_test == "True" and again.toIValue() is True
        test, counts = self._fresh("go_on"), count != _ENDLESS or next(body.inputs()).uses()
        if is_for and count != _ENDLESS:
            head = f"for {index} in range({count}):"
        else:
            is_for = False
            self._assign([test, index][: 1 + bool(counts)], [first_test, "0"][: 1 + bool(counts)])
            head = f"while {test}:" if count == _ENDLESS else f"while {test} and {index} < {count}:"
        with self._under(head):
            if self._block(body):
                results = self._read(body.outputs())
                self._assign([test, *carried][is_for:], results[is_for:])
                if counts and not is_for:
                    self._write(f"{index} = {index} + 1")

    def _attribute(self, node: Node) -> str:
        owner, name = self._read(node.inputs())[0], node.s("name")
        if name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__"):
            return f"{owner}.{name}"
        is_read = node.kind() == "prim::GetAttr"
        return f"getattr({owner}, {name!r})" if is_read else f"vars({owner})[{name!r}]"

    def _expression(self, node: Any, name: str) -> str:
        given = self._read(node.inputs())
        listed = ", ".join(given)
        match name:
            case "GetAttr":
                is_code = node.output().type().kind() == "IntType"
                return (
                    f"script.to_code({self._attribute(node)})" if is_code else self._attribute(node)
                )
            case "CallFunction" | "CallMethod" | "Enter" | "Exit":
                return self._call(node, name, given)
            case "ListUnpack" | "TupleUnpack":
                return listed
            case "TupleConstruct":
                return self._tuple(node.output().type(), given)
            case "TupleSlice":
                return f"{listed}[{node.i('beg')}:{node.i('end')}]"
            case "DictConstruct":
                pairs = zip(given[::2], given[1::2], strict=True)
                return f"{{{', '.join(f'{key}: {value}' for key, value in pairs)}}}"
            case "ConstantChunk":
                return f"{listed}.chunk({node.i('chunks')}, {node.i('dim')})"
            case "isinstance":
                return f"script.is_instance({listed}, {self._literal(tuple(node.tys('types')))})"
            case "fork":
                return f"{self._literal(decompile(node.g('Subgraph'), name))}({listed})"
            case "PythonOp":
                values = (f"script.for_python({each})" for each in given)
                sources = {"c": map(self._literal, node.scalar_args()), "d": values}
                arguments = ", ".join(next(sources[kind]) for kind in node.cconv())
                return f"{self._literal(node.pyobj())}({arguments})"
        if name in spellings.STRUCTURAL:
            return spellings.STRUCTURAL[name].format(*given, all=listed)
        return self._operator(node, name, given)

    def _tuple(self, kind: Type, items: Sequence[str]) -> str:
        text = str(kind)
        if not text.startswith("NamedTuple("):
            return f"({''.join(f'{item}, ' for item in items)})"
        fields, text = [], text.removeprefix("NamedTuple(")
        for element in kind.elements():
            field, _, text = text.partition(" : ")
            fields.append(field)
            text = text[len(element.str()) + len(", ") :]
        name = kind.annotation_str.rpartition(".")[2]
        return f"{self._literal(primitives.named_tuple(name, tuple(fields)))}({', '.join(items)})"

    def _call(self, node: Node, kind: str, given: list[str]) -> str:
        """A module's methods are looked up on it, so that the capture knows which module runs."""
        inputs = list(node.inputs())
        if kind == "CallFunction":
            name, method, given = inputs[0].node().s("name"), "", given[1:]
        else:
            name = method = node.s("name") if kind == "CallMethod" else f"__{kind.lower()}__"
        if not (method and script_graphs.is_module(inputs[0].type())):
            graph = script_graphs.graph_of_call(inputs, method, 3 * (kind == "Exit"))
            if graph is not None:
                return f"{self._literal(decompile(graph, name))}({', '.join(given)})"
        called = given[0] if method == "forward" else f"{given[0]}.{method}"
        return f"{called}({', '.join(given[1:])})"

    def _operator(self, node: Node, name: str, given: list[str]) -> str:
        schema = script_graphs.schema_of(node)
        if schema is None or "mkldnn" in name.lower():
            return f"script.unsupported({node.kind()!r})"
        keywords = []
        for index, argument in enumerate(schema.arguments):
            given[index] = _decoded(argument, given[index])
            if argument.kwarg_only:
                keywords.append(f"{argument.name}={given[index]}")
        takes_tensor = any(str(argument.type) == "Tensor" for argument in schema.arguments[:1])
        table = spellings.ON_TENSORS if takes_tensor else spellings.ON_PYTHON_VALUES
        if not takes_tensor and any(str(each.type) == "Tensor" for each in schema.returns):
            table = spellings.MAKING_TENSORS
        template = table.get(f"{name}.{schema.overload_name}") or table.get(name)
        has_out = any(argument.is_out for argument in schema.arguments)
        if template and schema.name.startswith(("aten::", "prim::")) and not has_out:
            return template.format(*given, all=", ".join(given), rest=", ".join(given[1:]))
        if table is spellings.ON_PYTHON_VALUES and schema.is_mutable:  # it would change a copy
            return f"script.unsupported({node.kind()!r})"
        namespace = schema.name.partition("::")[0]
        overload = f"torch.ops.{namespace}.{name}.{schema.overload_name or 'default'}"
        arguments = ", ".join([*given[: len(given) - len(keywords)], *keywords])
        if namespace == "aten" and name.removesuffix("_") in primitives.ON_SIZES:
            return f"script.arithmetic({name.removesuffix('_')!r}, {overload}, {arguments})"
        return f"{overload}({arguments})"


def _is_container(value: Value) -> bool:
    return value.type().kind() in ("ListType", "DictType")


def _decoded(argument: Any, text: str) -> str:
    """Give an operator a dtype, layout or memory format where the graph has an integer."""
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    if text == "None" or kind not in script_graphs.ENUMERATIONS:
        return text
    if text.isdigit():
        return str(primitives.from_code(kind, int(text)))
    return f"script.from_code({kind!r}, {text})"


def _placeholder(kind: Type) -> str:
    """A value that is never read, in a form that can be joined with a real one of its type."""
    if kind.kind() == "TupleType":
        return f"({''.join(f'{_placeholder(part)}, ' for part in kind.elements())})"
    zeros = {"TensorType": "0", "IntType": "0", "FloatType": "0.0", "BoolType": "False"}
    return {**zeros, "ListType": "[]"}.get(kind.kind(), "None")
