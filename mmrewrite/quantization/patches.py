"""Edits of one syntax-tree node that put quantizers round the operands of an operation."""

from __future__ import annotations

import ast
import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch

from mmrewrite.errors import RuleError
from mmrewrite.quantization.scope import UNKNOWN, Scope, dotted, last_name

QUANTIZER_NAME = re.compile(r"\w+_quantizer_\d+")
_SYNONYMS = {"matmul": ("matmul", "mm")}
_TWO_OPERANDS = (("input",), ("other", "mat2"))
_NOT_TORCH = {"np", "numpy", "math", "operator"}  # for a node whose imports are unknown


class Slot(NamedTuple):
    """Where an operand is kept: at an index of a list, or in a field of a node."""

    holder: Any
    key: int | str

    def get(self) -> ast.expr:
        key = self.key
        return self.holder[key] if isinstance(key, int) else getattr(self.holder, key)

    def put(self, node: ast.expr) -> None:
        if isinstance(self.key, int):
            self.holder[self.key] = node
        else:
            setattr(self.holder, self.key, node)


class Patch(ABC):
    """Recognises one kind of node, and edits it in place."""

    scope = Scope()

    @abstractmethod
    def should_patch(self, node: ast.AST) -> bool:
        """Say whether `patch` applies to `node`."""

    @abstractmethod
    def patch(self, node: ast.AST, nb_quant_node: int = 0) -> list[str]:
        """Edit `node`, and return the new quantizers' names, numbered from `nb_quant_node`."""

    def within(self, scope: Scope) -> Self:
        """Return a copy that knows what the names round the node mean."""
        bound = copy.copy(self)
        bound.scope = scope
        return bound

    def _require_match(self, node: ast.AST) -> None:
        if not self.should_patch(node):
            raise RuleError(
                f"{type(self).__name__} doesn't apply to `{ast.unparse(node)}`. "
                "Ask should_patch first."
            )


class OperandPatch(Patch):
    """Wraps each operand of the operation `op` in a quantizer of its own."""

    def __init__(self, op: str):
        self.op = op

    @abstractmethod
    def operands(self, node: ast.AST) -> list[Slot]:
        """Return the operands of `node`, or none if it is not this operation."""

    def should_patch(self, node: ast.AST) -> bool:
        operands = [slot.get() for slot in self.operands(node)]
        return bool(operands) and all(map(_takes_a_quantizer, operands))

    def patch(self, node: ast.AST, nb_quant_node: int = 0) -> list[str]:
        self._require_match(node)
        names = []
        for number, slot in enumerate(self.operands(node), nb_quant_node):
            names.append(f"{self.op.lower()}_quantizer_{number}")
            quantizer = ast.Attribute(ast.Name(self.scope.owner, ast.Load()), names[-1], ast.Load())
            call = ast.copy_location(ast.Call(quantizer, [slot.get()], []), slot.get())
            slot.put(ast.fix_missing_locations(call))
        return names


class Patch2ArgsNode(OperandPatch):
    """Quantizes both operands of `torch.op(p, q)`, where `op` is a name such as "matmul".

        torch.op(p, q) -> torch.op(self.op_quantizer_0(p), self.op_quantizer_1(q))

    Also `p.op(q)`, keyword operands, torch under another name and, for matmul, `p @ q` and `mm`.
    """

    def operands(self, node: ast.AST) -> list[Slot]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult) and self.op == "matmul":
            return [Slot(node, "left"), Slot(node, "right")]
        if not isinstance(node, ast.Call):
            return []
        names = _SYNONYMS.get(self.op, (self.op,))
        if _is_torch_function(node.func, names, self.scope) and (
            both := _arguments(node, _TWO_OPERANDS)
        ):
            return both
        if self._is_tensor_method(node.func, names) and len(node.args) < 2:
            other = _arguments(node, _TWO_OPERANDS[1:])
            return [Slot(node.func, "value"), *other] if other else []
        return []

    def _is_tensor_method(self, function: ast.expr, names: Sequence[str]) -> bool:
        if not isinstance(function, ast.Attribute) or function.attr not in names:
            return False
        receiver = self.scope.meaning(function.value)
        if receiver is not UNKNOWN:
            return isinstance(receiver, torch.Tensor)
        is_super = isinstance(function.value, ast.Call) and dotted(function.value.func) == "super"
        return not is_super and dotted(function.value) not in {self.scope.owner, "torch"}


class PatchAdd2ArgsNode(OperandPatch):
    """Quantizes both terms of a sum that goes into the layer named `op`.

    any.Op(p + q) -> any.Op(self.op_quantizer_0(p) + self.op_quantizer_1(q))
    """

    def operands(self, node: ast.AST) -> list[Slot]:
        if not isinstance(node, ast.Call) or last_name(node.func) != self.op:
            return []
        for slot in _arguments(node, [("input", "x", "hidden_states")]):
            total = slot.get()
            if isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add):
                return [Slot(total, "left"), Slot(total, "right")]
        return []


class PatchAttention(OperandPatch):
    """Wraps the query, key and value of `scaled_dot_product_attention`, and not its mask."""

    def __init__(self) -> None:
        super().__init__("scaled_dot_product_attention")

    def operands(self, node: ast.AST) -> list[Slot]:
        if isinstance(node, ast.Call) and _is_torch_function(node.func, [self.op], self.scope):
            return _arguments(node, [("query",), ("key",), ("value",)])
        return []


class PatchLayer(Patch):
    """Replaces the constructor of a layer with another.

    origin_module.OriginLayer(...) -> target_module.TargetLayer(...)
    """

    def __init__(
        self, origin_module: str, origin_layer: str, target_module: str, target_layer: str
    ):
        self.origin_module, self.origin_layer = origin_module, origin_layer
        self.target_module, self.target_layer = target_module, target_layer

    def should_patch(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        meaning = self.scope.meaning(node.func)
        if meaning is not UNKNOWN and self.origin_module in ("nn", "torch.nn"):
            return meaning is getattr(torch.nn, self.origin_layer, UNKNOWN)
        return f".{dotted(node.func)}".endswith(f".{self.origin_module}.{self.origin_layer}")

    def patch(self, node: ast.AST, nb_quant_node: int = 0) -> list[str]:
        self._require_match(node)
        assert isinstance(node, ast.Call)
        node.func = ast.parse(f"{self.target_module}.{self.target_layer}", mode="eval").body
        return []


DEFAULT_PATCHES: tuple[Patch, ...] = (
    Patch2ArgsNode("matmul"),
    Patch2ArgsNode("bmm"),
    Patch2ArgsNode("add"),
    PatchAdd2ArgsNode("LayerNorm"),
    PatchAttention(),
    PatchLayer("nn", "Linear", "quant_nn", "QuantLinear"),
)


def _is_torch_function(function: ast.expr, names: Sequence[str], scope: Scope) -> bool:
    meaning = scope.meaning(function)
    if meaning is not UNKNOWN:
        homes = (torch, torch.linalg, torch.nn.functional, torch.Tensor)
        return any(meaning is getattr(home, name, UNKNOWN) for home in homes for name in names)
    path = dotted(function).split(".")
    if isinstance(function, ast.Attribute) and isinstance(
        scope.meaning(function.value), ModuleType
    ):
        return False
    if scope.names:  # all the imports are known, so this is a local variable
        return False
    return path[-1] in names and path[0] not in {scope.owner, *_NOT_TORCH}


def _arguments(call: ast.Call, parameters: Sequence[Sequence[str]]) -> list[Slot]:
    """Find each leading parameter, by position or by one of its names. It is all or none."""
    slots = []
    for index, names in enumerate(parameters):
        keyword = next((keyword for keyword in call.keywords if keyword.arg in names), None)
        if index < len(call.args):
            slots.append(Slot(call.args, index))
        elif keyword:
            slots.append(Slot(keyword, "value"))
        else:
            return []
    return slots


def _takes_a_quantizer(operand: ast.expr) -> bool:
    if isinstance(operand, ast.UnaryOp):
        return _takes_a_quantizer(operand.operand)
    if isinstance(operand, ast.Call):
        return not QUANTIZER_NAME.fullmatch(last_name(operand.func))
    return not isinstance(operand, (ast.Starred, ast.Constant, ast.JoinedStr, ast.Tuple))
