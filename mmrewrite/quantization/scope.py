"""What the names in a piece of source mean, so that patches match meaning and not spelling."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

UNKNOWN: Any = object()


@dataclass(frozen=True)
class Scope:
    """`names` are the variables whose values are known, and `owner` is what `self` is called."""

    names: Mapping[str, Any] = field(default_factory=dict)
    owner: str = "self"

    def meaning(self, node: ast.expr) -> Any:
        """Return what a dotted name stands for, or UNKNOWN. No code runs to find out."""
        if isinstance(node, ast.Name):
            return self.names.get(node.id, UNKNOWN)
        if isinstance(node, ast.Attribute):
            base = self.meaning(node.value)
            if isinstance(base, (ModuleType, type)):
                return inspect.getattr_static(base, node.attr, UNKNOWN)
        return UNKNOWN

    def inside(self, function: ast.AST) -> Scope:
        """Return the scope in `function`, whose variables and imports hide those outside."""
        names = dict(self.names)
        nodes = list(ast.walk(function))
        for node in nodes:
            if isinstance(node, ast.arg):
                names.pop(node.arg, None)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                names.pop(node.id, None)
        for node in nodes:
            names |= _imported_by(node)
        return Scope(names, self.owner)


def _imported_by(node: ast.AST) -> dict[str, Any]:
    if isinstance(node, ast.Import):
        paths = {
            alias.asname or alias.name.split(".")[0]: (
                alias.name if alias.asname else alias.name.split(".")[0]
            )
            for alias in node.names
        }
        return {name: sys.modules.get(path) or ModuleType(path) for name, path in paths.items()}
    if isinstance(node, ast.ImportFrom) and not node.level:
        known = getattr(sys.modules.get(node.module or ""), "__dict__", {})
        return {alias.asname or alias.name: known.get(alias.name) for alias in node.names}
    return {}


def dotted(node: ast.expr) -> str:
    """Return `a.b.c` for such a node, and "" for any other."""
    if isinstance(node, ast.Attribute):
        base = dotted(node.value)
        return base and f"{base}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
