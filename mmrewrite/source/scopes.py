"""Compile one `def` as if it stood where the original does, without running anything.

The definition is nested in empty copies of the classes and functions that its qualified name
lists. The compiler then mangles private names, provides `__class__` and names nested classes just
as it did the first time.
"""

from __future__ import annotations
import __future__

import ast
import dis
from collections.abc import Iterable, Iterator
from types import CodeType

from mmrewrite.source.parsing import FunctionNode

_OPERATORS = {"BINARY_OP", "COMPARE_OP"}


def compile_in_place_of(
    node: FunctionNode, origin: CodeType, filename: str, names: Iterable[str] = ()
) -> CodeType:
    """Return the code of `node`, in which `names` and the origin's free variables are free."""
    free = sorted({*origin.co_freevars, *names})
    scopes = _scopes(origin)
    statement: ast.stmt = node
    for keyword, name in reversed(scopes):
        statement = _holding(f"{keyword} {name}(): pass", statement)
    outermost = scopes[0][1] if scopes else node.name
    declaration = "pass" if outermost in free else f"global {outermost}"
    closure = _holding(f"def closure({', '.join(free)}): {declaration}", statement)
    flags = origin.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.Module([closure], []), filename, "exec", flags, dont_inherit=True)
    for name in ("closure", *(name for _, name in scopes), node.name):
        code = next(inner for inner in _nested(code) if inner.co_name == name)
    return code.replace(co_qualname=origin.co_qualname)


def mangled(name: str, origin: CodeType) -> str:
    """Return `name` as the compiler spells it inside the class that `origin` is written in."""
    classes = [scope for keyword, scope in _scopes(origin) if keyword == "class"]
    owner = classes[-1].lstrip("_") if classes else ""
    private = name.startswith("__") and not name.endswith("__")
    return f"_{owner}{name}" if owner and private else name


def does_the_same(one: CodeType, other: CodeType) -> bool:
    """Compare names, numbers and operators. Bytecode itself depends on the rest of the file."""
    if any(name.startswith("@py") for c in (one, *_nested(one)) for name in c.co_names):
        return True  # pytest has rewritten its assertions
    return _vocabulary(one) == _vocabulary(other)


def _vocabulary(code: CodeType) -> set[str]:
    words = set()
    for part in (code, *_nested(code)):
        words |= {*part.co_names, *part.co_varnames} - {"__firstlineno__"}
        words |= {repr(c) for c in part.co_consts if isinstance(c, (int, float, complex))}
        words |= {i.argrepr for i in dis.get_instructions(part) if i.opname in _OPERATORS}
    return words


def _scopes(code: CodeType) -> list[tuple[str, str]]:
    parts = code.co_qualname.split(".")
    return [
        ("def" if following == "<locals>" else "class", name)
        for name, following in zip(parts, parts[1:], strict=False)  # noqa: RUF007
        if name.isidentifier()
    ]


def _holding(header: str, statement: ast.stmt) -> ast.stmt:
    holder = ast.parse(header).body[0]
    assert isinstance(holder, (ast.FunctionDef, ast.ClassDef))
    holder.body.append(statement)
    return holder


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code objects inside `code`, the outer ones first."""
    children = [const for const in code.co_consts if isinstance(const, CodeType)]
    yield from children
    for child in children:
        yield from _nested(child)
