"""Compile one `def` as if it stood where the original does, without running anything.

The definition is nested in empty copies of the classes and functions that its qualified name
lists. The compiler then mangles private names, provides `__class__` and names nested classes just
as it did the first time.
"""

from __future__ import annotations
import __future__

import ast
import dis
from collections.abc import Iterable
from types import CodeType

from mmrewrite.source.parsing import FunctionNode

# Instructions that hold an operator or, from Python 3.14, a small number.
_SPELLED_OUT = {"BINARY_OP", "COMPARE_OP", "LOAD_SMALL_INT"}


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
        code = next(inner for inner in code_objects(code)[1:] if inner.co_name == name)
    return code.replace(co_qualname=origin.co_qualname)


def mangled(name: str, origin: CodeType) -> str:
    """Return `name` as the compiler spells it inside the class that `origin` is written in."""
    classes = [scope for keyword, scope in _scopes(origin) if keyword == "class"]
    owner = classes[-1].lstrip("_") if classes else ""
    private = name.startswith("__") and not name.endswith("__")
    return f"_{owner}{name}" if owner and private else name


def does_the_same(one: CodeType, other: CodeType) -> bool:
    """Compare names, numbers and operators. Bytecode itself depends on the rest of the file."""
    if any(name.startswith("@py") for c in code_objects(one) for name in c.co_names):
        return True  # pytest has rewritten its assertions
    return _vocabulary(one) == _vocabulary(other)


def _vocabulary(code: CodeType) -> set[str]:
    words = set()
    for part in code_objects(code):
        words |= {*part.co_names, *part.co_varnames} - {"__firstlineno__"}
        words |= {repr(c) for c in part.co_consts if isinstance(c, (int, float, complex, slice))}
        steps = dis.get_instructions(part)
        words |= {step.argrepr or str(step.arg) for step in steps if step.opname in _SPELLED_OUT}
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


def code_objects(code: CodeType) -> list[CodeType]:
    """List `code` and the code objects inside it, the outer ones first."""
    found = [code]
    for outer in found:
        found += [const for const in outer.co_consts if isinstance(const, CodeType)]
    return found
