"""Turn an exporter's error into a few lines that name the user's own code."""

from __future__ import annotations

import contextlib
import keyword
import re
from collections.abc import Iterator, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from mmrewrite.capture.diagnoses import diagnose
from mmrewrite.capture.locations import (
    Line,
    at,
    causes,
    frames_of,
    is_raised_by_model,
    line_of_error,
    line_of_meta,
    line_of_model,
    lines_in,
    with_lines,
)
from mmrewrite.core.disk_space import DiskFullError, lack_of_space
from mmrewrite.core.moved_names import MissingName
from mmrewrite.core.quoting import quote
from mmrewrite.errors import ExportError, RewriteError
from mmrewrite.torch_compat.fx_nodes import nodes_of
from mmrewrite.torch_compat.operators import argument_names

_UNTRANSLATED = "These operators have no ONNX translation:"
_IN_MODEL = (
    "This line runs in PyTorch, and fails on the tensors of a capture, which have no values. Write "
    "it with plain torch operators, in the model or in a function rule on its function."
)
_AT_OPERATOR = (
    "Give the operator other arguments or another dtype, or write an operator rule for it "
    "(docs/operators.md)."
)
_IN_RULE = (
    "Correct that code. If it is a rule's, you can also switch that off with "
    " rewrite_config=dict(disable=[...])."
)
_UNKNOWN = (
    "No one line of the model raised this. Export its submodules alone to find the part that does; "
    "the traceback (--traceback) shows the step that failed."
)
_SIZED_BY_DATA = (
    "a tensor's size follows the input's data or the model's state, and it can't compile that",
    "Keep the tensor at its greatest size and mask it: for cache[:, :pos], use all of the cache "
    "under torch.arange(length) < pos. Or choose onnxruntime, which takes such sizes.",
)
_SKELETON = """\
    @SYMBOLICS_REGISTER.register_symbolic("{name}")
    def {function}(symbolic_wrapper, g, {arguments}):
        return g.op(...)"""


@contextlib.contextmanager
def explaining(
    what: str,
    model: torch.nn.Module | None = None,
    graph: torch.fx.GraphModule | None = None,
    *,
    compiles: bool = False,
) -> Iterator[None]:
    """Raise whatever goes wrong inside as an `ExportError` that starts with `what`, and has a line.

    `graph` is the program that is worked on. `compiles` says that a compiler which plans the
    tensors' memory has it.
    """
    try:
        yield
    except Exception as error:
        if lack_of_space(error) or isinstance(error, Warning):  # not the model's fault
            raise
        ours = next((cause for cause in causes(error) if isinstance(cause, RewriteError)), None)
        if ours is None:
            raise ExportError(f"{what}: {_explanation(error, model, graph, compiles)}") from error
        if isinstance(ours, ExportError):
            node = _node_of(error, graph)
            add_line(ours, line_of_meta(node.meta) if node else line_of_error(error))
        if ours is error:
            raise
        raise ours from None


@contextlib.contextmanager
def naming_model(model: object) -> Iterator[None]:
    """Give a refusal that has no line of its own the line that defines the model."""
    try:
        yield
    except ExportError as error:
        add_line(error, line_of_model(model))
        raise


def add_line(error: ExportError, line: Line | None) -> None:
    """Put `line` below the first line of the error's message, unless that names one."""
    if line and not (lines_in(str(error)) or isinstance(error, (MissingName, DiskFullError))):
        first, *rest = str(error).split("\n", 1)
        error.args = ("\n".join([first + at(line), *rest]),)


def is_explained(error: ExportError) -> bool:
    """Whether a refusal is of a known kind, and not only a quote of some error."""
    return not str(error).endswith((_IN_MODEL, _IN_RULE, _UNKNOWN))


def lists_all_operators(error: ExportError) -> bool:
    """Whether a refusal came after the whole model was captured, and lists all that ONNX lacks."""
    return str(error).startswith(_UNTRANSLATED)


def _explanation(
    error: Exception,
    model: torch.nn.Module | None,
    graph: torch.fx.GraphModule | None,
    compiles: bool,
) -> str:
    *_, root = causes(error)
    in_model = is_raised_by_model(error)
    node = None if in_model and line_of_error(error) else _node_of(error, graph)
    if compiles and graph and (sized := _sized_by_data(root, graph)):
        cause, advice = _SIZED_BY_DATA
        return f"{cause}.{at(line_of_meta(sized.meta))}\n{advice}"
    cause = quote(root)
    if node and (line := line_of_meta(node.meta)):
        advice = _AT_OPERATOR
        cause += f" (in {_as_written(node)})" if node.op == "call_function" else ""
    elif line := line_of_error(error):
        advice = _IN_MODEL if in_model else _IN_RULE
    else:
        line, advice = line_of_model(model), _UNKNOWN
    if known := diagnose(root, line):
        cause, advice = f"{known.cause}." if known.cause else cause, known.advice
    return f"{cause}{at(line)}\n{advice}"


def _node_of(error: BaseException, graph: torch.fx.GraphModule | None) -> torch.fx.Node | None:
    """Find the node that a pass over a graph failed at: the error names it, or a frame holds it."""
    text = " ".join(str(cause) for cause in causes(error))
    names = re.findall(r"(?:While executing|translating node) %(\w+)", text)
    held = [value for frame, _ in frames_of(error) for value in frame.f_locals.values()]
    suspects = [node for node in (nodes_of(graph) if graph else ()) if node.name in names]
    if constants := re.findall(r"lifted_tensor_\d+", text):
        made = (value.aten.gm for value in held if type(value).__name__ == "ExportArtifact")
        inputs = (node for module in made for node in module.graph.nodes)
        suspects += [user for node in inputs if constants[0] in node.name for user in node.users]
    suspects += [value for value in held if type(value) is torch.fx.Node]
    return next((node for node in suspects if line_of_meta(node.meta)), None)


def _sized_by_data(error: BaseException, graph: torch.fx.GraphModule) -> torch.fx.Node | None:
    """If the error is about a value that only data can give, find the first tensor of that size."""
    if not re.search(
        r"(?i)unbacked|data.?dependent|\bu\d+(\b|_)", f"{type(error).__name__} {error}"
    ):
        return None
    tensors = (node for node in nodes_of(graph) if torch.is_tensor(node.meta.get("val")))
    return next((node for node in tensors if free_unbacked_symbols(node.meta["val"].shape)), None)


def unsupported(nodes: Sequence[torch.fx.Node]) -> ExportError:
    """List every operator that has no translation, with a rule to start from."""
    found = []
    for node in nodes:
        values = [item.meta.get("val") for item in node.all_input_nodes]
        on_complex = any(torch.is_tensor(value) and value.is_complex() for value in values)
        name = f"{_as_written(node)}" + (" on complex tensors" if on_complex else "")
        found.append((name, line_of_meta(node.meta)))
    operators = dict.fromkeys(map(_as_written, nodes))
    skeletons = [
        _skeleton(operator) for operator in operators if hasattr(operator, "overloadpacket")
    ]
    symbolic = ", or a symbolic such as\n" + "\n".join(skeletons) if skeletons else "."
    return ExportError(
        f"{_UNTRANSLATED}{with_lines(found)}\n"
        f"Write a rule for each: a function rule that avoids it{symbolic}"
    )


def _as_written(node: torch.fx.Node) -> object:
    """A `prims` operator comes from a decomposition; the user knows the one that was decomposed."""
    is_primitive = getattr(node.target, "namespace", None) == "prims"
    return (node.meta.get("original_aten") if is_primitive else None) or node.target


def _skeleton(operator: object) -> str:
    name = operator.name().split(".")[0]  # type: ignore[attr-defined]
    arguments = [f"{n}_" if keyword.iskeyword(n) else n for n in argument_names(operator)]
    function = name.rpartition("::")[2].strip("_")
    listed = ", ".join("x" if argument == "self" else argument for argument in arguments)
    return _SKELETON.format(name=name, function=f"{function}_node", arguments=listed)
