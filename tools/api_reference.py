#!/usr/bin/env python3
"""Write docs/api.md from the docstrings of everything public: `python tools/api_reference.py`."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import public_api
import torch

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """\
# API reference

All that is listed here stays as it is in later releases, and any other module is internal.
`python tools/api_reference.py` writes this page from the docstrings.
"""
HANDED_OUT = "Objects that you are given"
# A constant or a type alias has no docstring of its own.
CONSTANTS = {
    "DEFAULT_PATCHES": "The patches for matrix products, additions, attention and `nn.Linear`.",
    "Session": "The type of what `Backend.open` returns: a function from a list of NumPy inputs to "
    "a list of NumPy outputs, in the signature's order.",
    "Size": "The type of a size: an int if it is static, and otherwise a `Value`.",
}
_PROPERTIES = (property, functools.cached_property)


class Reference:
    """`text` is the page, and `undocumented` names what lacks a docstring."""

    def __init__(self, objects: dict[str, Any]):
        self.undocumented: list[str] = []
        named = [*public_api.exported().items(), *((n, type(v)) for n, v in objects.items())]
        self._homes = {id(value): name for name, value in reversed(named)}
        blocks = [INTRODUCTION, " · ".join(map(_link, (*public_api.MODULES, HANDED_OUT)))]
        for module in map(importlib.import_module, public_api.MODULES):
            blocks += [f"## {module.__name__}", self._doc(module.__name__, module)]
            blocks += self._entries(
                {n: getattr(module, n) for n in module.__all__}, module.__name__
            )
        blocks += [f"## {HANDED_OUT}", "Functions return these, or rules and plugins receive them."]
        blocks += self._entries({name: type(value) for name, value in objects.items()})
        self.text = "\n\n".join(block.strip("\n") for block in blocks if block) + "\n"

    def _entries(self, values: dict[str, Any], module: str = "") -> Iterator[str]:
        repeats = []
        for name, value in sorted(values.items(), key=lambda item: item[0].lower()):
            if self._homes[id(value)] != f"{module}.{name}".lstrip("."):
                repeats.append(f"`{name}` is `{self._homes[id(value)]}`.")
                continue
            yield f"### {name}"
            if name in CONSTANTS:
                yield CONSTANTS[name]
            elif inspect.ismodule(value):
                yield f"The module {_link(value.__name__)}."
            elif inspect.isfunction(value):
                yield from (_code(name, value), self._doc(name, value))
            else:
                yield from self._class(name, value, is_made_by_users=bool(module))
        if repeats:
            yield from ("### Other names", "\n".join(f"- {line}" for line in repeats))

    def _class(self, name: str, value: Any, is_made_by_users: bool) -> Iterator[str]:
        kind = value if isinstance(value, type) else type(value)
        if is_made_by_users and kind is value and public_api.constructor(kind) not in ("", "()"):
            yield _code(name, kind)
        yield (about := self._doc(name, kind))
        members = public_api.members(kind)
        if base := next((base for base in kind.__mro__[1:] if id(base) in self._homes), None):
            yield f"Base class: `{self._homes[id(base)]}`."
            members = {k: v for k, v in members.items() if k not in public_api.members(base)}
        plain, described = [], []
        for key, member in sorted(members.items()):
            if key.startswith(("test_", "__")):
                continue
            is_method = bool(public_api.method(member))
            text = _member_doc(kind, key) if is_method or isinstance(member, _PROPERTIES) else ""
            if text:
                label = f"{key}{_signature(getattr(kind, key))}" if is_method else key
                described.append(f"- `{label}`\n\n{_indented(text)}")
                continue
            plain.append(f"`{key}{public_api.method(member)}`")
            is_code = is_method or isinstance(member, _PROPERTIES)
            if is_code and f"`{key}`" not in about and not _is_torchs(kind, key):
                self.undocumented.append(f"{name}.{key}")
        if plain:
            yield f"Members: {', '.join(plain)}."
        yield from described

    def _doc(self, name: str, value: Any) -> str:
        text = inspect.cleandoc(value.__doc__ or "")
        if not text or text.startswith(f"{value.__name__}("):  # what a dataclass is given
            self.undocumented.append(name)
        return text


def _member_doc(kind: type, name: str) -> str:
    """Return the docstring of a member, or of the one in mmrewrite that it overrides."""
    owners = (base for base in kind.__mro__ if base.__module__.startswith("mmrewrite."))
    texts = (getattr(base, name).__doc__ for base in owners if name in vars(base))
    return inspect.cleandoc(next(filter(None, texts), ""))


def _is_torchs(kind: type, name: str) -> bool:
    """Say whether a member does what torch's of that name does, in a module or in a `Value`."""
    if issubclass(kind, torch.nn.Module):
        return hasattr(torch.nn.Module, name) or name == "convolve"
    return kind.__name__ == "Value" and hasattr(torch.Tensor, name)


def _signature(function: Any) -> inspect.Signature:
    """Return the parameters and the result, with their annotations as the source has them."""
    signature = inspect.signature(function)
    parameters = [
        item.replace(annotation=_written(item.annotation), default=public_api.literal(item.default))
        for item in signature.parameters.values()
        if item.name != "self"
    ]
    result = signature.empty if isinstance(function, type) else signature.return_annotation
    return inspect.Signature(parameters, return_annotation=_written(result))


def _written(annotation: Any) -> Any:
    is_text = isinstance(annotation, str)
    return public_api.Text(annotation) if is_text else inspect.Parameter.empty


def _code(name: str, function: Any) -> str:
    """Return a signature as a code block, with a line for each parameter if it is long."""
    signature = _signature(function)
    call = f"{name}{signature}"
    if len(call) > 100:
        # Without defaults and annotations, each comma separates two parameters, `*` or `/`.
        given = signature.parameters
        bare = inspect.Signature([inspect.Parameter(key, item.kind) for key, item in given.items()])
        lines = (
            f"    {given.get(word.lstrip('*'), word)},\n" for word in str(bare)[1:-1].split(", ")
        )
        result = str(signature.replace(parameters=[])).removeprefix("()")
        call = f"{name}(\n{''.join(lines)}){result}"
    return f"```py\n{call}\n```"


def _indented(text: str) -> str:
    return "\n".join(f"  {line}".rstrip() for line in text.splitlines())


def _link(title: str) -> str:
    return f"[{title}](#{title.lower().replace('.', '').replace(' ', '-')})"


def main() -> str | None:
    reference = Reference(public_api.handed_out())
    PAGE.write_text(reference.text, encoding="utf-8")
    missing = ", ".join(reference.undocumented)
    return f"These have no docstring: {missing}" if missing else None


if __name__ == "__main__":
    sys.exit(main())
