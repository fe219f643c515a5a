"""Read TorchScript's graphs and modules."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch
from torch import _C

if TYPE_CHECKING:
    from torch._C import Graph, Node, Value

Type: TypeAlias = Any  # torch's stubs lack most methods of these two
Schema: TypeAlias = Any

# By the integers that stand for them in a graph.
ENUMERATIONS: dict[str, Sequence[object]] = {
    "ScalarType": [
        getattr(torch, name)
        for name in (
            "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64",
            "complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32",
            "bfloat16", "quint4x2",
        )
    ],
    "Layout": [torch.strided, torch.sparse_coo, torch.sparse_csr],
    "MemoryFormat": [
        torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d
    ],
}  # fmt: skip

_SCRIPTED = re.compile(r'File "(.+)", line (\d+)[^\n]*\n(?:.*\n)*?(.*)\n *~+(?: <--- HERE)?\n')
_TRACED = re.compile(r"^(.+)\((\d+)\): \S+$", re.MULTILINE)


class Place(NamedTuple):
    """A line of source. `text` is what it said when it was compiled, if that was kept."""

    file: str
    number: int
    text: str = ""


def places_of(node: Node) -> list[Place]:
    """Return a scripted node's line, or the stack of a traced one from the innermost frame out."""
    where = str(node.sourceRange())
    if stack := _TRACED.findall(where):
        return [Place(file, int(number)) for file, number in stack]
    found = _SCRIPTED.search(where)
    return [Place(found[1], int(found[2]), found[3].strip())] if found else []


def schema_of(node: Node) -> Schema | None:
    """Return the schema of the operator that a node calls, if it has one."""
    text = node.schema()
    return None if text == "(no schema)" else _C.parse_schema(text)


def graph_of_call(inputs: Sequence[Value], method: str = "", nones: int = 0) -> Graph | None:
    """Return the graph of the function `inputs[0]`, or of its `method`, or None if that is C++.

    Python can't look up either, so a graph that only makes the call is inlined. `nones` are further
    arguments.
    """
    graph: Any = _C.Graph()
    given = [] if method else [graph.insertNode(graph.createClone(inputs[0].node(), None)).output()]
    given += [graph.addInput().setType(value.type()) for value in inputs[len(given) :]]
    given += [graph.insertConstant(None) for _ in range(nones)]
    kind = "prim::CallMethod" if method else "prim::CallFunction"
    call = graph.insertNode(graph.create(kind, given, 1))
    graph.registerOutput((call.s_("name", method) if method else call).output())
    _C._jit_pass_inline(graph)
    is_left = any(node.kind() == kind for node in graph.nodes()) and graph.findNode(kind) == call
    return None if is_left else graph


def has_graph(method: torch.ScriptMethod) -> bool:
    """Whether a method is TorchScript's own, and not that of a class written in C++."""
    return ".torch.classes." not in str(method.schema.arguments[0].type)  # type: ignore[attr-defined]


def is_module(kind: Type) -> bool:
    """Whether a value of this type is a module, as opposed to an object of a scripted class."""
    return kind.kind() == "InterfaceType" or "forward" in "".join(kind.method_names())


def is_scripted(module: object) -> bool:
    """Whether a module was scripted, traced or loaded."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def scripted_original(value: Any) -> Any:
    """Return the scripted module that a plain one stands in for. Any other value is its own."""
    original = vars(value).get("_scripted") if isinstance(value, torch.nn.Module) else None
    return original() if original else value


def operators_in(module: torch.jit.ScriptModule) -> set[str]:
    """Name the operators that a module's own methods call."""
    graphs = (compiled(module)._get_method(name).graph for name in compiled(module)._method_names())
    return {name for graph in graphs for name in _operators(graph)}


def _operators(block: Any) -> Iterator[str]:
    for node in block.nodes():
        yield node.kind()
        for inner in node.blocks():
            yield from _operators(inner)


def attribute_names(module: torch.jit.ScriptModule) -> list[str]:
    """Name a scripted module's own parameters, buffers and other attributes that hold data."""
    attributes = _C.ConcreteModuleType.from_jit_type(compiled(module)._type()).get_attributes()  # type: ignore[attr-defined]
    return [name for name, (kind, _) in attributes.items() if "__torch__" not in kind.str()]


def method_of(module: torch.jit.ScriptModule, name: str) -> torch.ScriptMethod | None:
    """Return a compiled method, even that of a traced submodule, which Python may not call."""
    return compiled(module)._get_method(name) if compiled(module)._has_method(name) else None


def compiled(module: torch.jit.ScriptModule) -> Any:
    """Return the C++ module, whose attributes can be read and set."""
    return module._c


def wrapped(module: Any) -> torch.jit.ScriptModule:
    """The reverse of `compiled`."""
    return torch.jit._recursive.wrap_cpp_module(module)  # type: ignore[no-any-return]


def copy_hooks(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Give `target` the hooks that run before and after the `forward` of `source`."""
    for name, hooks in vars(source).items():
        if name.startswith("_forward_") and "hooks" in name:
            vars(target)[name].update(hooks)
