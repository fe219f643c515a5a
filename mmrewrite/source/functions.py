"""From a function to its syntax tree, and from an edited tree back to a function."""

from __future__ import annotations

import ast
import difflib
import functools
import hashlib
import inspect
import linecache
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType
from typing import Any

from mmrewrite.core.annotations import copy_annotations
from mmrewrite.errors import summarize
from mmrewrite.source.parsing import REWRITTEN, FunctionNode, SourceError, parse_code, stale
from mmrewrite.source.scopes import compile_in_place_of, does_the_same, mangled

# For each rewritten text: the file that it came from, and the line there of each of its lines.
_origins: dict[str, tuple[str, dict[int, int]]] = {}


def function_tree(function: FunctionType) -> FunctionNode:
    """Return a new tree of the function's definition, with the line numbers of its file.

    `function` is taken as it is: `innermost` gets it out from under its decorators.
    """
    _require_current_source(function.__code__)
    return parse_code(function.__code__)


@functools.lru_cache(maxsize=1024)
def _require_current_source(code: CodeType) -> None:
    try:
        again = compile_in_place_of(parse_code(code), code, code.co_filename)
    except SyntaxError:
        raise stale(code) from None
    if not does_the_same(code, again):
        raise stale(code)


def compile_function(
    tree: FunctionNode, origin: FunctionType, names: Mapping[str, Any] | None = None
) -> FunctionType:
    """Make a function of `tree` that shares the globals, closure and defaults of `origin`.

    `names` are further variables that the new text can read; the origin's module gains none.
    Decorators in the tree are shown in the text but not applied, and annotations aren't evaluated.
    """
    old = origin.__code__
    cells = dict(zip(old.co_freevars, origin.__closure__ or (), strict=True))
    added = {mangled(name, old): CellType(value) for name, value in (names or {}).items()}
    try:
        text = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
        code, node = _compile_text(text, old, old.co_filename, tuple(added))
    except (SyntaxError, AttributeError, TypeError, ValueError) as error:
        raise SourceError(
            f"The rewritten {old.co_qualname} is not valid Python ({summarize(error)})."
        ) from error
    _publish(code.co_filename, text, old.co_filename, _line_map(node, tree))
    cells |= added
    closure = tuple(cells.get(name) or _new_cell(name, origin) for name in code.co_freevars)
    function = FunctionType(code, origin.__globals__, origin.__name__, None, closure)
    _set_defaults(function, node, origin, names or {})
    function.__module__ = origin.__module__
    copy_annotations(origin, function)
    setattr(function, REWRITTEN, True)
    return function


def source_diff(origin: FunctionType, tree: FunctionNode) -> str:
    """Return the unified diff from `origin` to `tree`: empty if they mean the same."""
    code = origin.__code__
    before = ast.unparse(parse_code(code)).splitlines()
    after = ast.unparse(ast.fix_missing_locations(tree)).splitlines()
    place = f"{code.co_filename}:{code.co_firstlineno}"
    return "\n".join(difflib.unified_diff(before, after, place, "rewritten", lineterm=""))


def original_location(filename: str, line: int) -> tuple[str, int]:
    """Map a line of rewritten text back to the user's file. Any other line maps to itself."""
    while filename in _origins:
        filename, lines = _origins[filename]
        line = lines[max((known for known in lines if known <= line), default=min(lines))]
    return filename, line


@functools.lru_cache(maxsize=1024)  # with a new code object, torch.compile would compile again
def _compile_text(
    text: str, origin: CodeType, path: str, names: tuple[str, ...]
) -> tuple[CodeType, FunctionNode]:
    node = ast.parse(text).body[0]
    if not isinstance(node, FunctionNode):
        raise TypeError("it is not a def statement")
    digest = hashlib.sha256(f"{path}:{origin.co_firstlineno}:{text}".encode()).hexdigest()[:8]
    filename = f"<rewritten {origin.co_qualname} {digest}>"
    return compile_in_place_of(node, origin, filename, names), node


def _publish(filename: str, text: str, path: str, lines: dict[int, int]) -> None:
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    _origins[filename] = (path, lines)


def _line_map(printed: ast.AST, edited: ast.AST) -> dict[int, int]:
    new, old = ([n for n in ast.walk(t) if isinstance(n, ast.stmt)] for t in (printed, edited))
    return {ours.lineno: theirs.lineno for ours, theirs in zip(new, old, strict=False)}


def _new_cell(name: str, origin: FunctionType) -> CellType:
    """An edit may call `super()` in a method that didn't, and so has no `__class__` cell."""
    first, *rest = origin.__code__.co_qualname.split(".")[:-1] or [""]
    owner = origin.__globals__.get(first)
    for part in rest:
        owner = inspect.getattr_static(owner, part, None)
    if name != "__class__" or not isinstance(owner, type):
        raise SourceError(
            f"The rewritten {origin.__qualname__} uses {name} from an enclosing scope, which the "
            "original doesn't keep. Give its value in `names`."
        )
    return CellType(owner)


def _set_defaults(
    function: FunctionType, node: FunctionNode, origin: FunctionType, names: Mapping[str, Any]
) -> None:
    """A default whose text is unchanged keeps its object; only an edited one is evaluated."""
    positional, keyword = _default_nodes(node)
    if not positional and not keyword:
        return
    old = origin.__code__
    old_positional, old_keyword = _default_nodes(parse_code(old))
    parameters = reversed(old.co_varnames[: old.co_argcount])
    values = dict(zip(parameters, reversed(origin.__defaults__ or ()), strict=False))
    values |= origin.__kwdefaults__ or {}
    before = {name: ast.dump(value) for name, value in (old_positional | old_keyword).items()}

    def value_of(name: str, expression: ast.expr) -> Any:
        if before.get(name) == ast.dump(expression) and mangled(name, old) in values:
            return values[mangled(name, old)]
        code = compile(ast.Expression(expression), function.__code__.co_filename, "eval")
        return FunctionType(code, {**origin.__globals__, **names})()

    function.__defaults__ = tuple(value_of(*item) for item in positional.items()) or None
    function.__kwdefaults__ = {mangled(k, old): value_of(k, v) for k, v in keyword.items()} or None


def _default_nodes(node: FunctionNode) -> tuple[dict[str, ast.expr], dict[str, ast.expr]]:
    given = node.args
    positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    with_default = positional[len(positional) - len(given.defaults) :]
    keyword = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    return (
        dict(zip(with_default, given.defaults, strict=True)),
        {argument.arg: default for argument, default in keyword if default is not None},
    )
