"""Go through a class, patch what can be patched, and say why the rest was left alone."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from mmrewrite.quantization.patches import OperandPatch, Patch, PatchLayer
from mmrewrite.quantization.scope import Scope, last_name

_NO_PATCH = "no patch covers this operation"
_LAYER = "only nn.Linear is replaced in source; quantize() converts built layers"
_ELSEWHERE = "its products are in another function, outside this class"
_EXPENSIVE = {
    **dict.fromkeys(("einsum", "baddbmm", "addmm", "tensordot", "linear"), _NO_PATCH),
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d", "Conv1D"), _LAYER),
    **dict.fromkeys(("attention_interface", "MultiheadAttention"), _ELSEWHERE),
    **dict.fromkeys(
        ("matmul", "mm", "bmm", "scaled_dot_product_attention"),
        "it is not torch's, or its operands aren't written out",
    ),
}


@dataclass(frozen=True)
class PatchSite:
    """An operation in a class's source: whether it is `patched`, and if not, the `reason`."""

    line: int
    method: str
    text: str
    quantizers: tuple[str, ...] = ()
    reason: str = ""

    @property
    def patched(self) -> bool:
        return not self.reason

    def __str__(self) -> str:
        outcome = "patched" if self.patched else f"left alone: {self.reason}"
        return f"line {self.line}, {self.method}: {self.text} ({outcome})"


def patch_class(tree: ast.ClassDef, scope: Scope, patches: Sequence[Patch]) -> list[PatchSite]:
    """Edit `tree` in place, with one counter in source order, and return every site."""
    early = _run_while_building(tree)
    sites: list[PatchSite] = []
    for statement in tree.body:
        first = sum(len(site.quantizers) for site in sites)
        is_early = getattr(statement, "name", None) in early
        obstacle = "it runs in __init__, before the quantizers exist" if is_early else ""
        sites += patch_member(statement, scope, patches, first, obstacle)
    return sites


def patch_member(
    member: ast.stmt, scope: Scope, patches: Sequence[Patch], first: int, obstacle: str = ""
) -> list[PatchSite]:
    """Edit one statement of a class. With an `obstacle`, no quantizer may be put in it."""
    owner = instance_name(member)
    scope = replace(scope.inside(member), owner=owner or scope.owner)
    bound = [patch.within(scope) if isinstance(patch, Patch) else patch for patch in patches]
    found = []
    for node, hindrance in sorted(_expressions(member, owner), key=lambda item: _position(item[0])):
        patch = next((patch for patch in bound if patch.should_patch(node)), None)
        if patch is None:
            reason = _why_no_patch(node, bound)
        else:
            reason = "" if isinstance(patch, PatchLayer) else obstacle or hindrance
        if patch or reason:
            method = getattr(member, "name", "the class body")
            site = PatchSite(_position(node)[0], method, ast.unparse(node), reason=reason)
            found.append((site, patch, node))
    sites = []
    for site, patch, node in found:
        names = patch.patch(node=node, nb_quant_node=first) if patch and site.patched else []
        first += len(names)
        sites.append(replace(site, quantizers=tuple(names)))
    return sites


def instance_name(member: ast.AST) -> str | None:
    """Return what a method calls its instance, or None if `member` has none."""
    if not isinstance(member, (ast.FunctionDef, ast.AsyncFunctionDef)):
        return None
    if {"staticmethod", "classmethod"} & {last_name(item) for item in member.decorator_list}:
        return None
    return next((item.arg for item in (*member.args.posonlyargs, *member.args.args)), None)


def _expressions(member: ast.stmt, owner: str | None) -> Iterator[tuple[ast.AST, str]]:
    """Yield the operations in `member`, outer first, each with what keeps a quantizer out."""
    no_instance = "there is no instance here to hold a quantizer"

    def walk(node: ast.AST, parent: ast.AST, hindrance: str) -> Iterator[tuple[ast.AST, str]]:
        if isinstance(node, (ast.Call, ast.BinOp, ast.AugAssign)):
            unused = isinstance(parent, ast.Expr) and not any(
                keyword.arg == "out" for keyword in getattr(node, "keywords", ())
            )
            yield node, hindrance or ("its result is not used" if unused else "")
        if isinstance(node, ast.ClassDef) or (node is not member and _rebinds(node, owner)):
            hindrance = no_instance
        for child in ast.iter_child_nodes(node):
            in_header = node is member and not isinstance(child, ast.stmt)
            yield from walk(child, node, no_instance if in_header else hindrance)

    return walk(member, member, "" if owner else no_instance)


def _rebinds(node: ast.AST, owner: str | None) -> bool:
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
        return False
    return any(isinstance(item, ast.arg) and item.arg == owner for item in ast.walk(node.args))


def _position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def _why_no_patch(node: ast.AST, patches: Sequence[Patch]) -> str:
    if any(isinstance(patch, OperandPatch) and patch.operands(node) for patch in patches):
        return "an operand is a constant, is unpacked, or has a quantizer already"
    if isinstance(getattr(node, "op", None), ast.MatMult):
        return _NO_PATCH
    if isinstance(node, ast.Call):
        name = last_name(node.func)
        is_layer_call = ast.unparse(node.func) == f"self.{name}"
        return "" if is_layer_call else _EXPENSIVE.get(name, "")
    return ""


def _run_while_building(tree: ast.ClassDef) -> set[str]:
    """Name `__init__` and the methods that it calls, directly or not."""
    methods = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    early, waiting = set(), ["__init__", "__post_init__"]
    while waiting:
        name = waiting.pop()
        if name in methods and name not in early:
            early.add(name)
            prefix = f"{instance_name(methods[name])}."
            calls = (node for node in ast.walk(methods[name]) if isinstance(node, ast.Call))
            called = (ast.unparse(call.func) for call in calls)
            waiting += [text.removeprefix(prefix) for text in called if text.startswith(prefix)]
    return early
