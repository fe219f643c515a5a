"""Complex tensors, as real ones with a last axis of 2.

An operator that only moves or adds elements acts on the two parts separately, and a product of
tensors expands into real products. So most operators need no rule of their own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

from mmrewrite.onnx.builder import Builder, Value, constant, stack, where
from mmrewrite.rewriters.operator_call import OperatorCall
from mmrewrite.rules.operators.arithmetic import angle_of, is_negative, length_of, with_sign
from mmrewrite.rules.operators.common import aten, decomposition_elsewhere, translation
from mmrewrite.rules.operators.layout import spelt_out
from mmrewrite.torch_compat.layouts import as_complex

complex_translation = functools.partial(translation, numbers="complex")
# For what ONNX's stock exporter translates itself.
complex_elsewhere = functools.partial(complex_translation, ir="program")


@dataclass
class Complex:
    re: Value
    im: Value

    @classmethod
    def of(cls, x: Any, dtype: torch.dtype | None = None) -> Complex:
        if not isinstance(x, Value):
            return cls(constant(complex(x).real, dtype), constant(complex(x).imag, dtype))
        if x.is_complex:
            return cls(*(x.take(-1, part).to(dtype or x.dtype) for part in (0, 1)))
        x = x.to(dtype or x.dtype)
        return cls(x, constant(0, x.dtype).expand_as(x).shaped(x.dims))

    def packed(self) -> Value:
        return stack([self.re, self.im], -1)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.re + other.re, self.im + other.im)

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __mul__(self, z: Complex) -> Complex:
        return Complex(self.re * z.re - self.im * z.im, self.re * z.im + self.im * z.re)

    def __truediv__(self, z: Complex) -> Complex:
        size = z.abs()  # its square could overflow
        return (self * Complex(z.re / size, -z.im / size)).over(size)

    def over(self, divisor: Any) -> Complex:
        return Complex(self.re / divisor, self.im / divisor)

    def times_i(self) -> Complex:
        return Complex(-self.im, self.re)

    def abs(self) -> Value:
        return length_of(self.re, self.im)

    def exp(self) -> Complex:
        size = self.re.exp()
        return Complex(size * self.im.cos(), size * self.im.sin())

    def log(self) -> Complex:
        return Complex(self.abs().log(), angle_of(self.im, self.re))

    def sqrt(self) -> Complex:
        large = ((self.abs() + self.re.abs()) / 2).sqrt()
        small = where(large == 0, 0, self.im.abs() / (2 * large))
        im = with_sign(where(self.re < 0, large, small), is_negative(self.im))
        return Complex(where(self.re < 0, small, large), im)

    def sinh(self) -> Complex:
        return (self.exp() + -(-self).exp()).over(2)

    def cosh(self) -> Complex:
        return (self.exp() + (-self).exp()).over(2)

    def tanh(self) -> Complex:
        t, s, c = self.re.tanh(), self.im.sin(), self.im.cos()
        return Complex(t * c, s) / Complex(c, t * s)

    def reciprocal(self) -> Complex:
        return Complex.of(1, self.re.dtype) / self


_UNARY: dict[str, Callable[[Complex], Complex | Value]] = {
    "exp": Complex.exp,
    "log": Complex.log,
    "sqrt": Complex.sqrt,
    "sinh": Complex.sinh,
    "cosh": Complex.cosh,
    "tanh": Complex.tanh,
    "reciprocal": Complex.reciprocal,
    "rsqrt": lambda z: z.sqrt().reciprocal(),
    "sin": lambda z: -z.times_i().sinh().times_i(),
    "cos": lambda z: z.times_i().cosh(),
    "tan": lambda z: -z.times_i().tanh().times_i(),
    "sigmoid": lambda z: ((-z).exp() + Complex.of(1, z.re.dtype)).reciprocal(),
    "sgn": lambda z: z.over(where(z.abs() == 0, 1, z.abs())),
    "angle": lambda z: angle_of(z.im, z.re),
    "conj_physical": lambda z: Complex(z.re, -z.im),
    "_conj_physical": lambda z: Complex(z.re, -z.im),
    "isnan": lambda z: z.re.isnan() | z.im.isnan(),
    "isinf": lambda z: z.re.isinf() | z.im.isinf(),
    "isfinite": lambda z: ~(z.re - z.re + z.im - z.im).isnan(),
}


@complex_translation(" ".join(f"{name}.default" for name in _UNARY))
def complex_function(g: Builder, z: Value) -> Value:
    result = _UNARY[g.call.op.overloadpacket.__name__](Complex.of(z))
    return result.packed() if isinstance(result, Complex) else result


@complex_elsewhere("abs.default _conj")
def modulus_or_conjugate(g: Builder, x: Value) -> Value:
    z = Complex.of(x)
    return z.abs() if g.call.op is aten.abs.default else Complex(z.re, -z.im).packed()


@decomposition_elsewhere("complex polar")
def complex_from_parts(call: OperatorCall, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    parts = (a * b.cos(), a * b.sin()) if call.op is aten.polar.default else (a, b)
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(*parts), -1))


def _has_one_dtype(call: OperatorCall) -> bool:
    tensors = call.tensors if call.op is aten.cat.default else [call.input]
    return len({x.dtype for x in tensors}) == 1 and bool(call.arguments.get("dims", True))


@decomposition_elsewhere(
    "view.default _unsafe_view permute transpose.int slice.Tensor narrow.default squeeze.dim "
    "squeeze.dims flip roll cat.default clone neg.default",
    numbers="complex",
    when=_has_one_dtype,
)
def move_pairs(call: OperatorCall, x: Any, *_: Any, **__: Any) -> torch.Tensor:
    """The same operator on the pairs, with its axes counted from the front."""
    rank = max(x[0].ndim if isinstance(x, (list, tuple)) else x.ndim, 1)
    pairs = tree_map(torch.view_as_real, x)
    if "size" in call.arguments:
        return as_complex(pairs.reshape(*call.size, 2))
    given = {
        name: tree_map(lambda axis: axis % rank, value) if name.startswith("dim") else value
        for name, value in list(call.arguments.items())[1:]
        if name != "memory_format"
    }
    if call.op is aten.permute.default:
        given["dims"] = [*given["dims"], rank]
    return as_complex(call.op(pairs, *given.values()))


@translation("_neg_view", numbers="both")
def negated_view(g: Builder, x: Value) -> Value:
    """The imaginary part of a conjugate is a view with a pending minus sign."""
    return -x


def _is_real(x: Any) -> bool:
    return not (x.is_complex if isinstance(x, Value) else isinstance(x, complex))


def _is_mixed(call: OperatorCall) -> bool:
    return len({getattr(x, "dtype", None) for x in call.args[:2]}) > 1 or bool(call.kwargs)


@complex_translation(
    "mul.Tensor mul.Scalar add.Tensor add.Scalar sub.Tensor sub.Scalar", when=_is_mixed
)
@complex_elsewhere("mul.Tensor mul.Scalar add.Tensor add.Scalar sub.Tensor sub.Scalar")
@complex_translation("div.Tensor div.Scalar true_divide.Tensor true_divide.Scalar rsub")
def complex_arithmetic(g: Builder, a: Any, b: Any, alpha: Any = 1) -> Value:
    name = g.call.op.overloadpacket.__name__
    if name == "rsub" or (name == "mul" and _is_real(a)):
        a, b = b, a
    if _is_real(b) and not _is_real(a) and name in ("mul", "div") and isinstance(a, Value):
        factor = constant(b, g.dtype).unsqueeze(-1)
        return a.to(g.dtype) * factor if name == "mul" else a.to(g.dtype) / factor
    x, y = Complex.of(a, g.dtype), Complex.of(b, g.dtype)
    y = y if alpha == 1 else y * Complex.of(alpha, g.dtype)
    if name in ("add", "sub", "rsub"):
        return (x + y if name == "add" else x + -y).packed()
    return (x * y if name == "mul" else x / y).packed()


@complex_translation("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def complex_power(g: Builder, base: Any, exponent: Any) -> Value:
    z, w = Complex.of(base, g.dtype), Complex.of(exponent, g.dtype)
    if not isinstance(exponent, Value) and exponent in (1, 2, 3, 4):
        return functools.reduce(Complex.__mul__, [z] * int(exponent.real)).packed()
    power, at_zero = (z.log() * w).exp(), (w.abs() == 0).to(g.dtype)
    zero = (z.abs() == 0) & (w.re >= 0)
    return Complex(where(zero, at_zero, power.re), where(zero, 0, power.im)).packed()


@complex_translation("eq.Tensor eq.Scalar ne.Tensor ne.Scalar")
def complex_equality(g: Builder, a: Value, b: Any) -> Value:
    x = Complex.of(a)
    y = Complex.of(b, None if isinstance(b, Value) else x.re.dtype)
    equal = (x.re == y.re) & (x.im == y.im)
    return equal if g.call.op.overloadpacket is aten.eq else ~equal


@complex_translation("_to_copy prims::convert_element_type")
def complex_cast(g: Builder, x: Value, *_: Any, **__: Any) -> Value:
    z = Complex.of(x)
    if g.results[0].is_complex():
        return x if x.is_complex else z.packed()
    return (z.re != 0) | (z.im != 0) if g.dtype is torch.bool else z.re


@complex_translation("linalg_vector_norm")
def complex_norm(g: Builder, z: Value, order: float, dim: Any, keepdim: bool, **_: Any) -> Value:
    size = Complex.of(z, g.dtype).abs()
    return g.stock(size, order, size.axes(dim), keepdim)


_DATA_SCALARS = ("value", "fill_value", "s", "self", "other")


def _part(value: Any, name: str, part: str, dtype: torch.dtype) -> Any:
    """One part of an argument. Indices, masks and sizes are the same for both."""
    if isinstance(value, list):
        return [_part(item, "", part, dtype) for item in value]
    if isinstance(value, Value):
        is_data = value.dtype.is_floating_point
        return getattr(Complex.of(value, dtype), part) if is_data else value
    if isinstance(value, torch.dtype):
        return dtype
    if name in _DATA_SCALARS and value is not None:
        return complex(value).real if part == "re" else complex(value).imag
    return value


@complex_translation(
    "alias as_strided constant_pad_nd pad cumsum detach diagonal diagonal_copy expand gather "
    "index.Tensor _unsafe_index index_select index_put.default lift_fresh_copy repeat tile "
    "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d select.int "
    "select_scatter slice_scatter scatter.src scatter_add squeeze.default unsqueeze unfold tril "
    "triu view_copy.default where.self where.ScalarOther "
    "where.ScalarSelf masked_fill masked_scatter fill full.default full_like new_full "
    "zeros.default zeros_like new_zeros empty.memory_format empty_like new_empty empty_strided "
    "repeat_interleave.self_int prims::broadcast_in_dim prims::reshape prims::squeeze "
    "prims::transpose"
)
@complex_translation(
    "sum.default sum.dim_IntList mean.default mean.dim", when=lambda c: not c.arguments.get("dim")
)
@complex_elsewhere("sum.dim_IntList mean.dim roll flip index_add index_copy")
def each_part(g: Builder, *args: Any, **kwargs: Any) -> Any:
    parts = []
    for part in ("re", "im"):
        given = [_part(v, n, part, g.dtype) for n, v in zip(g.call.arguments, args, strict=False)]
        parts.append(g.stock(*given, **{n: _part(v, n, part, g.dtype) for n, v in kwargs.items()}))
    return Complex(*parts).packed()


@complex_translation("ones.default ones_like new_ones")
def complex_ones(g: Builder, *args: Any, **_: Any) -> Value:
    given = [_part(value, "", "re", g.dtype) for value in args]
    return Complex.of(g.stock(*given, dtype=g.dtype)).packed()


@complex_translation("copy.default")
def complex_copy(g: Builder, x: Value, source: Value, _: bool) -> Value:
    return complex_cast(g, source).expand_as(x)


@complex_translation("split_with_sizes unbind.int")
def complex_pieces(g: Builder, z: Value, *args: Any) -> list[Value]:
    dim = args[-1] % (z.ndim - 1)
    if g.call.op is aten.unbind.int:
        return [z.take(dim, k) for k in range(len(g.results))]
    bounds = itertools.pairwise(itertools.accumulate(args[0], initial=0))
    return [z.slice(dim, start, stop) for start, stop in bounds]


@complex_translation("cat", when=lambda call: len({x.dtype for x in call.tensors}) > 1)
def complex_cat(g: Builder, tensors: list[Value], dim: int) -> Value:
    packed = [Complex.of(x, g.dtype).packed() for x in tensors]
    return g.op("Concat", *packed, axis=dim % g.results[0].ndim)


def _multilinear(product: Callable[..., Value], factors: list[Complex]) -> Complex:
    """Multiply out (a + b i)(c + d i)..., with a real product for each choice of parts."""
    terms: tuple[list[Value], list[Value]] = ([], [])
    for choice in itertools.product((0, 1), repeat=len(factors)):
        term = product(*(z.im if part else z.re for z, part in zip(factors, choice, strict=True)))
        terms[sum(choice) % 2].append(-term if sum(choice) % 4 > 1 else term)
    return Complex(*(functools.reduce(Value.__add__, found) for found in terms))


@complex_translation("einsum")
def complex_einsum(g: Builder, equation: str, operands: list[Value], **_: Any) -> Value:
    equation = spelt_out(equation, g.call.tensors)
    product = functools.partial(g.op, "Einsum", equation=equation, ndim=g.results[0].ndim)
    return _multilinear(product, [Complex.of(x, g.dtype) for x in operands]).packed()


@complex_translation("mm.default bmm.default mv dot linear addmm.default baddbmm.default")
def complex_product(g: Builder, *args: Any, beta: Any = 1, alpha: Any = 1) -> Value:
    name = g.call.op.overloadpacket.__name__
    addend, a, b = args if "add" in name else ((*args, None)[2], *args[:2])
    x, y = Complex.of(a, g.dtype), Complex.of(b, g.dtype)
    y = Complex(y.re.mT, y.im.mT) if name == "linear" and y.re.ndim > 1 else y
    z = _multilinear(functools.partial(g.op, "MatMul", ndim=g.results[0].ndim), [x, y])
    z = z if alpha == 1 else z * Complex.of(alpha, g.dtype)
    if addend is not None and beta != 0:
        z = z + Complex.of(addend, g.dtype) * Complex.of(beta, g.dtype)
    return z.packed()
