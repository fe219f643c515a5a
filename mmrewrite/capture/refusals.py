"""Turn an exporter's error into a few lines that name the user's own code."""

from __future__ import annotations

import contextlib
import keyword
import re
from collections.abc import Iterator, Sequence

import torch

from mmrewrite.capture.locations import Line, at, causes, line_of_error, line_of_meta
from mmrewrite.core.disk_space import lack_of_space
from mmrewrite.errors import ExportError, RewriteError, summarize
from mmrewrite.torch_compat.operators import argument_names

_ADVICE = {
    "data-dependent": "The code needs a value that only the data can give. Compute both sides and "
    "choose with torch.where or torch.cond, in the model or in a function rule.",
    "numpy": "NumPy can't be captured. Write a function rule that does the same in torch.",
    "non-nested symint": "A dynamic size can't be the key of a dict or set. Fix that axis, or "
    "write a function rule that computes the value without looking it up.",
    "data pointer": "Code outside torch reads this tensor. Give its function a symbolic rule.",
}
_SKELETON = """\
    @SYMBOLICS_REGISTER.register_symbolic("{name}")
    def {function}(symbolic_wrapper, g, {arguments}):
        return g.op(...)"""


@contextlib.contextmanager
def explaining(
    what: str, model: torch.nn.Module | None = None, graph: torch.fx.GraphModule | None = None
) -> Iterator[None]:
    """Raise whatever goes wrong inside as an `ExportError` that starts with `what`."""
    try:
        yield
    except Exception as error:
        if lack_of_space(error):  # not the model's fault
            raise
        chain = list(causes(error))
        if ours := next((cause for cause in chain if isinstance(cause, RewriteError)), None):
            if ours is error:
                raise
            raise ours from None
        line = _line_of_node(error, graph) or line_of_error(error, model)
        raise ExportError(_explanation(what, chain[-1], line)) from error


def _explanation(what: str, error: BaseException, line: Line | None) -> str:
    summary = summarize(error)
    advice = next((text for key, text in _ADVICE.items() if key in summary.lower()), None)
    if advice is _ADVICE["data-dependent"]:
        summary = summary.split(" (unhinted")[0].split(".  ")[0]
    return f"{what}: {summary}{at(line)}\n{advice or 'A rule for that code can replace it.'}"


def _line_of_node(error: BaseException, graph: torch.fx.GraphModule | None) -> Line | None:
    """torch names the node at which a pass over a graph failed."""
    text = " ".join(str(cause) for cause in causes(error))
    names = re.findall(r"(?:While executing|translating node) %(\w+)", text)
    if graph is None or not names:
        return None
    nodes = (node for node in graph.graph.nodes if node.name in names)
    return next((line for node in nodes if (line := line_of_meta(node.meta))), None)


def unsupported(nodes: Sequence[torch.fx.Node]) -> ExportError:
    """List every operator that has no translation, with a rule to start from."""
    by_operator: dict[object, list[torch.fx.Node]] = {}
    for node in nodes:
        by_operator.setdefault(_as_written(node), []).append(node)
    lines = ["These operators have no ONNX translation:"]
    for operator, uses in by_operator.items():
        values = [item.meta.get("val") for item in uses[0].all_input_nodes]
        on_complex = any(torch.is_tensor(value) and value.is_complex() for value in values)
        lines.append(f"  {operator}" + (" on complex tensors" if on_complex else ""))
        places = dict.fromkeys(str(line) for node in uses if (line := line_of_meta(node.meta)))
        lines += [f"    at {place}" for place in list(places)[:3]]
    lines.append("Write a rule for each: a function rule that avoids it, or a symbolic such as")
    lines += [_skeleton(operator) for operator in by_operator if hasattr(operator, "name")]
    return ExportError("\n".join(lines))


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
