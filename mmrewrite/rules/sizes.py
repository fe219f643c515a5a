"""Python's arithmetic on sizes, where ONNX's differs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from mmrewrite.graph.registry import GRAPH_REWRITERS, GraphRewriter
from mmrewrite.onnx.builder import Value, constant
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rewriters.operator_lowering import translate_by
from mmrewrite.rules.operators.common import decomposition, known
from mmrewrite.torch_compat.fx_nodes import nodes_of


def _is_integers_by_size(call: OperatorCall) -> bool:
    return isinstance(call.other, torch.SymInt) and not call.input.is_floating_point()


@decomposition("remainder.Scalar", when=_is_integers_by_size)
def remainder_by_size(call: OperatorCall, x: torch.Tensor, size: Any) -> torch.Tensor:
    """Stock takes the divisor for a constant."""
    return torch.remainder(x, torch.scalar_tensor(size, dtype=x.dtype, device=x.device))


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx")
def sizes_round_down(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    """a // b = (a - a % b) / b, exactly.

    ONNX's Div rounds toward zero, which would turn the ceiling `-(-n // k)` into a floor.
    """
    signed = list(filter(_may_be_negative, nodes_of(program.graph_module, [operator.floordiv])))
    for node in signed:
        a, b = node.args
        node.args = _before(node, operator.sub, a, _before(node, operator.mod, a, b)), b
    for module in filter(None, {node.graph.owning_module for node in signed}):
        module.recompile()
    return len(signed)


def _two_to(exponent: Value) -> Value:
    return constant([2**k for k in range(63)]).take(0, exponent)


_BITWISE: dict[Any, Callable[[Value, Value], Value]] = {
    operator.lshift: lambda a, b: a * _two_to(b),
    operator.rshift: lambda a, b: a // _two_to(b),
    **{function: function for function in (operator.and_, operator.or_, operator.xor)},
}


@GRAPH_REWRITERS.register_pass("decomposed", ir="onnx", order=910)
def bits_of_sizes(rewriter: GraphRewriter, program: torch.export.ExportedProgram) -> int:
    """`n >> 1` and `n & 1`. Stock's translations take no plain number."""
    nodes = nodes_of(program.graph_module, _BITWISE)
    found = [node for node in nodes if isinstance(node.meta.get("val"), torch.SymInt)]
    for node in found:
        translate_by(node, lambda a, b, f=_BITWISE[node.target]: f(constant(a), constant(b)))
    return len(found)


def _value(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument


def _may_be_negative(quotient: Node) -> bool:
    return not all(known(_value(argument) >= 0) for argument in quotient.args)


def _before(node: Node, function: Any, *args: Any) -> Node:
    with node.graph.inserting_before(node):
        made = node.graph.call_function(function, args)
    made.meta["val"] = function(*map(_value, args))
    return made
