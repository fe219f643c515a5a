"""Find the syntax tree of a function or class that is already defined."""

from __future__ import annotations

import ast
import functools
import inspect
from types import CodeType, FunctionType
from typing import Any, TypeAlias

from mmrewrite.errors import RuleError
from mmrewrite.rewriters.gates import behind

FunctionNode: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

REWRITTEN = "__mmrewrite_rewritten__"  # set on a function that was compiled from an edited tree


class SourceError(RuleError):
    """The text of a function or class can't be read, or its edited tree can't be compiled."""


def innermost(function: Any, name: str | None = None) -> FunctionType:
    """Return the function as its author wrote it, from under its decorators and descriptors.

    A decorator that doesn't set `__wrapped__` is seen through if `name`, the attribute that holds
    `function`, is given.
    """
    return ungated(innermost_object(function, name))


def ungated(function: Any) -> Any:
    """While any context redirects a function, its own code is in a copy of it."""
    gated = behind(str(id(function)))
    return gated[0] if gated else function


def innermost_object(function: Any, name: str | None = None) -> FunctionType:
    """Like `innermost`, but the very object that callers reach, which is what to redirect."""
    given, seen = function, set()
    while id(function) not in seen and (inner := _under(ungated(function), name)) is not None:
        seen.add(id(function))
        function = inner
    if not isinstance(function, FunctionType):
        advice = "Name one of its methods" if isinstance(given, type) else "Use a function rule"
        raise SourceError(
            f"{_name_of(given)} is not a function written in Python, so it has no source to "
            f"rewrite. {advice} instead."
        )
    return function


def _under(function: Any, name: str | None) -> Any:
    if isinstance(function, property):
        return function.fget
    if isinstance(function, functools.cached_property):
        return function.func
    for attribute in ("__func__", "__wrapped__"):
        inner = getattr(function, attribute, None)
        if inner is not None and not hasattr(inner, REWRITTEN):
            return inner
    if name and isinstance(function, FunctionType) and function.__name__ != name:
        held = inspect.getclosurevars(function).nonlocals.values()
        return next((item for item in held if getattr(item, "__name__", None) == name), None)
    return None


def parse_code(code: CodeType) -> FunctionNode:
    """Return a new tree for the `def` that `code` came from, with its file's line numbers."""
    if code.co_name == "<lambda>":
        raise SourceError(
            f"The lambda at {code.co_filename}:{code.co_firstlineno} has no definition of its own "
            "to rewrite. Write it with def, or rewrite the function that holds it."
        )
    node = _parse(code, code.co_qualname)
    if not isinstance(node, FunctionNode) or node.name != code.co_name:
        raise stale(code)
    return node


def class_tree(cls: type) -> ast.ClassDef:
    """Return a new tree for the definition of `cls`, with its file's line numbers."""
    node = _parse(cls, _name_of(cls))
    if not isinstance(node, ast.ClassDef):
        raise SourceError(f"The source of {_name_of(cls)} is not a class statement.")
    return node


def stale(code: CodeType) -> SourceError:
    return SourceError(
        f"The text at {code.co_filename}:{code.co_firstlineno} is not what {code.co_qualname} "
        "runs: the file changed after it was imported, or an import hook altered the function. "
        "Restart Python, or use a function rule."
    )


def _parse(subject: Any, name: str) -> ast.stmt | None:
    try:
        lines, first = inspect.getsourcelines(subject)
    except (OSError, TypeError) as error:
        raise SourceError(
            f"{name} has no source to rewrite ({error}). It is compiled, was made by exec, or was "
            "typed at a prompt. Define it in a file, or use a function or module rule."
        ) from None
    # Dedenting would alter multi-line strings, so an indented block is given something to be in.
    indented = lines[0][:1].isspace()
    try:
        module = ast.parse("if True:\n" * indented + "".join(lines))
    except SyntaxError:
        return None
    ast.increment_lineno(module, first - 1 - indented)
    node = next(iter(module.body), None)
    return node.body[0] if indented and isinstance(node, ast.If) else node


def _name_of(subject: Any) -> str:
    return getattr(subject, "__qualname__", None) or repr(subject)
