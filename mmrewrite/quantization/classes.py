"""Quantized versions of whole classes, as syntax trees."""

from __future__ import annotations

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from mmrewrite.errors import RuleError
from mmrewrite.quantization.patches import DEFAULT_PATCHES, Patch
from mmrewrite.quantization.scope import Scope, last_name
from mmrewrite.quantization.sites import PatchSite, instance_name, patch_class
from mmrewrite.source import SourceError, class_tree

_NEW_QUANTIZER = "TensorQuantizer(quant_nn.QuantLinear.default_quant_desc_input)"
_FORWARDING_INIT = "def __init__(self, *args, **kwargs): super().__init__(*args, **kwargs)"


def list_class_to_patch(
    model_module: ModuleType, patches: Sequence[Patch] = DEFAULT_PATCHES
) -> list[str]:
    """Name, in source order, the classes of a Python module that any of `patches` would change."""
    if not isinstance(model_module, ModuleType):
        raise RuleError(f"model_module must be a Python module, not a {type(model_module)}.")
    try:
        tree = ast.parse(inspect.getsource(model_module))
    except (OSError, TypeError) as error:
        raise SourceError(f"{model_module.__name__} has no source to read ({error}).") from None
    scope = Scope(vars(model_module))
    names = (
        node.name
        for node in _classes(tree)
        if any(site.patched for site in patch_class(node, scope, patches))
    )
    return list(dict.fromkeys(names))


def add_quant_to_module(
    module_to_patch: type, new_module_name: str, patches: Sequence[Patch] = DEFAULT_PATCHES
) -> ast.Module:
    """Return the source of a class, renamed and patched.

    The tree runs in a namespace that has the globals of the class's module, `quant_nn` and
    `TensorQuantizer`.
    """
    if not isinstance(new_module_name, str) or not new_module_name.isidentifier():
        raise RuleError(f"new_module_name must be a class name, not {new_module_name!r}.")
    tree = _tree_of(module_to_patch)
    sites = patch_class(tree, scope_of(module_to_patch), patches)
    _declare(tree, [name for site in sites for name in site.quantizers])
    _rename(tree, new_module_name)
    _drop_docstring_decorators(tree)
    return ast.fix_missing_locations(ast.Module([tree], []))


def list_patch_sites(
    module_to_patch: type, patches: Sequence[Patch] = DEFAULT_PATCHES
) -> list[PatchSite]:
    """Return the sites that `add_quant_to_module` patches, and those that it leaves alone."""
    return patch_class(_tree_of(module_to_patch), scope_of(module_to_patch), patches)


def scope_of(cls: type) -> Scope:
    """Return the globals of the class's module, and what its methods close over."""
    names: dict[str, Any] = dict(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
    for method in vars(cls).values():
        if isinstance(method, FunctionType) and isinstance(
            inner := inspect.unwrap(method), FunctionType
        ):
            for name, cell in zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    names[name] = cell.cell_contents
    return Scope(names)


def _tree_of(cls: type) -> ast.ClassDef:
    if not isinstance(cls, type):
        raise RuleError(
            f"module_to_patch must be a class, not a {type(cls).__name__} object. "
            "For a model that is already built, use quantize()."
        )
    return class_tree(cls)


def _classes(node: ast.AST) -> Iterator[ast.ClassDef]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield child
        elif not isinstance(child, (ast.expr, ast.FunctionDef, ast.AsyncFunctionDef)):
            yield from _classes(child)


def _declare(tree: ast.ClassDef, names: list[str]) -> None:
    """Make every way out of `__init__` create the quantizers."""
    if not names:
        return
    methods = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    init: Any = next((node for node in reversed(methods) if node.name == "__init__"), None)
    if init is None:
        init = ast.parse(_FORWARDING_INIT).body[0]
        tree.body.insert(tree.body.index(methods[0]) if methods else len(tree.body), init)
    text = "\n".join(f"{instance_name(init)}.{name} = {_NEW_QUANTIZER}" for name in names)
    if not isinstance(init.body[-1], ast.Return):
        init.body += ast.parse(text).body
    _BeforeReturns(text).generic_visit(init)


class _BeforeReturns(ast.NodeTransformer):
    def __init__(self, text: str):
        self.text = text

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            return node
        if not isinstance(node, ast.Return):
            return self.generic_visit(node)
        last = [ast.Expr(node.value)] if node.value else []  # `return super().__init__()`
        return [*last, *ast.parse(self.text).body, ast.Return(None)]


def _drop_docstring_decorators(tree: ast.ClassDef) -> None:
    """Transformers' `auto_docstring` only writes `__doc__`, and fails outside that library."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
            node.decorator_list = [
                decorator
                for decorator in node.decorator_list
                if last_name(getattr(decorator, "func", decorator)) != "auto_docstring"
            ]


def _rename(tree: ast.ClassDef, name: str) -> None:
    """`super(Old, self)` must follow, as the new class doesn't derive from the old."""
    for statement in tree.body:
        for node in ast.walk(statement):
            match node:
                case ast.Call(func=ast.Name(id="super"), args=[first, _]):
                    if ast.unparse(first).split(".")[-1] == tree.name:
                        node.args[0] = ast.Name(name, ast.Load())
    tree.name = name
