"""Quotients that are rounded as PyTorch's are, where the last digit decides a result.

OpenVINO computes a / b as a * (1 / b), so that floor(41.0 / 41.0) is 0, and float64 as float32.
"""

from __future__ import annotations

import math
from fractions import Fraction

import torch

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder import Value, constant, where
from mmrewrite.onnx.builder.replacement import NodeBuilder
from mmrewrite.onnx.graphs import made_by, operands, scalar
from mmrewrite.rules.graph import node_rule
from mmrewrite.rules.operators.arithmetic import two_product
from mmrewrite.rules.operators.common import INF

_STEPS = {"Floor", "Ceil", "Round", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_CARRIERS = {
    "Add", "Sub", "Mul", "Neg", "Abs", "Clip", "Min", "Max", "Where", "Cast", "Identity",
    "Reshape", "Squeeze", "Unsqueeze", "Expand",
}  # fmt: skip
_REACH = 4  # nodes between a quotient and the step that it decides


def _decides_a_step(value: ir.Value, reach: int = _REACH) -> bool:
    for node in value.consumers():
        dtype = node.outputs[0].dtype
        if node.op_type in _STEPS or (node.op_type == "Cast" and dtype and dtype.is_integer()):
            return True
        if reach and node.op_type in _CARRIERS and _decides_a_step(node.outputs[0], reach - 1):
            return True
    return False


def _residue(a: Value, q: Value, b: Value) -> Value:
    """a - q b, without the rounding of the product."""
    product, error = two_product(q, b)
    return (a - product) - error


def _if_finite(better: Value, plain: Value) -> Value:
    return where(better.abs() < INF, better, plain)


def _quotient(a: Value, b: Value) -> Value:
    """One step of Newton's method gives the nearest float."""
    q = a / b
    return _if_finite(q + _residue(a, q, b) / b, q)


def _fmod(g: NodeBuilder, a: Value, b: Value) -> Value:
    """A quotient that was rounded up to a whole number leaves a residue of the wrong sign."""
    size, period = a.abs(), b.abs()
    rest = _residue(size, _quotient(size, period).floor(), period)
    rest = rest - period * _quotient(rest, period).floor()  # for quotients above 2**24 too
    return _if_finite(rest * a.sign(), g.again(a, b))


@node_rule("Div", "Mod", backend="openvino", order=930)
def exact_float_quotients(g: NodeBuilder, a: Value, b: Value) -> Value | None:
    """Correct each float remainder, and each quotient that is soon rounded or compared."""
    if a.dtype not in (torch.float32, torch.float64):
        return None
    if abs(math.frexp(scalar(b.onnx) or 0)[0]) == 0.5:  # a power of two
        return None
    if g.replaced.op_type == "Mod":
        return _fmod(g, a, b)
    return _quotient(a, b) if _decides_a_step(g.replaced.outputs[0]) else None


def _integer_and_factor(product: ir.Node) -> tuple[ir.Value, float] | None:
    """Match double(n) * factor, for a factor that is a plain fraction such as 0.7 or 1 / 3."""
    for value, other in (product.inputs, product.inputs[::-1]):
        cast, factor = made_by(value, "Cast"), scalar(other)
        if cast and operands(cast)[0].dtype == ir.DataType.INT64 and factor:
            is_plain = 0 < factor < 100 and float(_fraction(factor)) == factor
            return (operands(cast)[0], factor) if is_plain else None
    return None


def _fraction(factor: float) -> Fraction:
    return Fraction(factor).limit_denominator(1000)


def _floor_of_product(n: Value, factor: float) -> Value:
    """int(n * factor) as float64 gives it: n p // q, or one less where 90 * 0.7 falls short of 63.

    It does if n times the factor's own error is over half the gap to the float below the result.
    """
    p, q = _fraction(factor).as_integer_ratio()
    whole, rest = n / q, n % q
    result = whole * p + rest * p / q
    shortfall = (_fraction(factor) - Fraction(factor)) * q * 2**54  # for each of `whole`
    if shortfall <= 0:
        return result
    powers = [2**k for k in range(31)]
    limits = constant([min(power // shortfall, 2**30) for power in powers])
    limit = limits.take(0, (constant(powers[:-1]) < result.unsqueeze(-1)).long().sum(-1))
    return result - ((rest == 0) & (whole > limit)).long()


@node_rule("Cast", backend="openvino", order=920)
def scale_sizes_in_integers(g: NodeBuilder, x: Value) -> Value | None:
    """Python and `interpolate` compute int(size * factor) in float64, which it lacks."""
    source = made_by(x.onnx, "Floor")
    product = made_by(source.inputs[0] if source else x.onnx, "Mul")
    to_long = g.replaced.attributes.get_int("to") == ir.DataType.INT64
    is_wide = x.dtype is torch.float64
    found = _integer_and_factor(product) if product and to_long and is_wide else None
    if not found or found[0].shape is None or len(found[0].shape):
        return None
    n = Value(found[0], torch.int64, ())
    return where(n >= 0, _floor_of_product(n, found[1]), x.long())
