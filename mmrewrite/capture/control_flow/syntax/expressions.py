"""Rewrite the expressions in which Python asks a value for its truth or its length."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection

from mmrewrite.capture.control_flow.syntax.nodes import call, contains, deferred, load
from mmrewrite.capture.control_flow.syntax.results import is_received

BUILTINS = frozenset(
    {"all", "any", "bool", "enumerate", "len", "list", "max", "min", "range", "reversed", "sum"}
    | {"sorted", "tuple", "zip"}
)
TENSOR_TYPES = frozenset(f"{kind}Tensor" for kind in ("", "Float", "Double", "Long", "Int"))
_CONSUMERS = frozenset({"all", "any", "list", "max", "min", "sorted", "sum", "tuple"})
_RELATIONS = {
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.In: "in",
    ast.NotIn: "not in",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Is: "is",
    ast.IsNot: "is not",
}


def name_of(callee: ast.expr) -> str | None:
    """Return the last part of a callee's dotted name."""
    return getattr(callee, "id", None) or getattr(callee, "attr", None)


def repeats_one_item(node: ast.AST) -> bool:
    """Whether `node` is `[item] * count`."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
        return False
    return isinstance(node.left, ast.List) and len(node.left.elts) == 1


def _extends_a_variable(node: ast.Call) -> bool:
    """Whether `node` is `items.extend(more)`."""
    if not isinstance(node.func, ast.Attribute) or node.func.attr != "extend":
        return False
    return isinstance(node.func.value, ast.Name) and len(node.args) == 1 and not node.keywords


def _appends_to_an_item(node: ast.Call) -> bool:
    """Whether `node` is `lists[index].append(item)`."""
    if not isinstance(node.func, ast.Attribute) or node.func.attr != "append" or node.keywords:
        return False
    index = getattr(node.func.value, "slice", None)
    return index is not None and not isinstance(index, (ast.Slice, ast.Tuple))


class Expressions(ast.NodeTransformer):
    """Rewrites expressions. `shadowed` builtins mean something else; `lines` are graph breaks.

    The calls at the lines in `wants_bool` have been given a symbolic bool, and need a plain one.
    """

    def __init__(
        self,
        shadowed: Collection[str],
        lines: Collection[int],
        wants_bool: Collection[int],
        receiver: str | None,
    ):
        self.shadowed, self.lines, self.receiver = shadowed, lines, receiver
        self.wants_bool = wants_bool

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            return node
        if isinstance(node, ast.expr) and contains([node], ast.NamedExpr):
            return self._with_assignment(node)
        return super().visit(node)  # type: ignore[no-any-return]

    def _with_assignment(self, node: ast.expr) -> ast.AST:
        """In a lambda, `:=` would assign a variable of the lambda."""
        is_lazy = isinstance(node, (ast.BoolOp, ast.IfExp, ast.ListComp, ast.GeneratorExp))
        return self.generic_visit(node) if is_lazy else super().visit(node)  # type: ignore[no-any-return]

    def test(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and not contains([node], ast.NamedExpr):
            name = "all_of" if isinstance(node.op, ast.And) else "any_of"
            return call(name, *(deferred(self.test(value)) for value in node.values))
        return self.value(node)

    def value(self, node: ast.expr) -> ast.expr:
        result = self.visit(node)
        assert isinstance(result, ast.expr)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        *first, result = map(self.value, node.values)
        for value in reversed(first):
            result = call(name, value, deferred(result))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return call("not_", self.test(node.operand))
        return self.generic_visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return call("repeated", node.left, node.right) if repeats_one_item(node) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        sides = (deferred(self.value(side)) for side in (node.body, node.orelse))
        return call("branch", self.test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        relations = [_RELATIONS.get(type(op)) for op in node.ops]
        operands = [node.left, *node.comparators]
        constants = [operand.value for operand in operands if isinstance(operand, ast.Constant)]
        if {"is", "is not"} & set(relations):
            if len(relations) > 1 or not isinstance(getattr(operands[1], "value", None), bool):
                return node
            is_plain = False
        elif relations[0] in ("in", "not in"):
            is_plain = not all(isinstance(value, (int, float)) for value in constants)
        else:
            is_plain = bool(constants) or relations[0] not in ("==", "!=")
        if None in relations or (len(relations) == 1 and is_plain):
            return node
        args = [node.left]
        for relation, operand in zip(relations, node.comparators, strict=True):
            args += [ast.Constant(relation), operand if len(args) == 1 else deferred(operand)]
        return call("compare", *args)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        name = None if name in self.shadowed else name
        if name == "super" and not node.args and self.receiver:  # implicit only in the method
            return ast.Call(node.func, [load("__class__"), load(self.receiver)], [])
        if name in _CONSUMERS and node.args and isinstance(first := node.args[0], ast.GeneratorExp):
            lazy = name in ("any", "all") and node.lineno not in self.lines
            node.args[0] = first if lazy else ast.ListComp(first.elt, first.generators)
        if _appends_to_an_item(node):
            item = vars(node.func)["value"]
            return call("append_at", *map(self.value, (item.value, item.slice, *node.args)))
        self.generic_visit(node)
        starred = [arg.value for arg in node.args if isinstance(arg, ast.Starred)]
        if name == "zip" and len(starred) == len(node.args) == 1:
            node.func, node.args = call("unzip").func, starred
        elif name in BUILTINS:
            node.func = call(f"{name}_").func
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "tolist":
            return call(node.func.attr, node.func.value, *node.args)
        elif _extends_a_variable(node):
            return call("extend", deferred(vars(node.func)["value"]), *node.args)
        elif name_of(node.func) in TENSOR_TYPES and len(node.args) == 1 and not node.keywords:
            return call("construct", node.func, *node.args)
        elif isinstance(node.func, ast.Attribute) and node.func.attr == "sort" and not node.args:
            node.args = [node.func.value]
            node.func = call("sort").func
        elif name_of(node.func) in ("nlargest", "nsmallest") and len(node.args) > 1:
            node.func, node.args = call("first_few").func, [node.func, *node.args]
        elif is_received(node):
            node.func, node.args = call("receive").func, [node.func, *node.args]
        if name not in BUILTINS and any(
            node.lineno <= line <= (node.end_lineno or 0) for line in self.wants_bool
        ):
            node.func, node.args = call("with_bools").func, [node.func, *node.args]
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        self.generic_visit(node)
        has_star = any(isinstance(item, ast.Starred) for item in node.elts)
        if not has_star or not isinstance(node.ctx, ast.Load):
            return node
        parts = (
            item.value if isinstance(item, ast.Starred) else ast.List([item], ast.Load())
            for item in node.elts
        )
        return call("spliced", *parts)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        """A list may be indexed by a number that only the data tells, and a tensor by a range."""
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else []
        ranges = [isinstance(p, ast.Call) and name_of(p.func) in ("range", "list") for p in parts]
        self.generic_visit(node)
        for position in itertools.compress(itertools.count(), ranges):
            parts[position] = call("as_index", parts[position])
        is_plain = isinstance(node.slice, (ast.Slice, ast.Tuple, ast.Constant))
        if is_plain or node.lineno not in self.lines or not isinstance(node.ctx, ast.Load):
            return node
        return call("pick", node.value, node.slice)

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        """Each clause becomes a function from one item to the list of what it contributes."""
        result: ast.expr = ast.List([self.value(node.elt)], ast.Load())
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                nothing = deferred(ast.List([], ast.Load()))
                result = call("branch", self.test(test), deferred(result), nothing)
            if isinstance(clause.target, ast.Name):
                each = deferred(result, clause.target.id)
            else:
                once = ast.comprehension(
                    clause.target, ast.List([load("_item")], ast.Load()), [], 0
                )
                each = deferred(
                    ast.Subscript(ast.ListComp(result, [once]), ast.Constant(0)), "_item"
                )
            result = call("collect", self.value(clause.iter), each)
        return result
