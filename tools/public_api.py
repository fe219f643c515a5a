#!/usr/bin/env python3
"""Add new public names, parameters and flags to tests/released/public_api.txt.

    python tools/public_api.py

It only adds. If something in that file is gone or has changed incompatibly, it says what, and
writes nothing. Each line is a name, a name with its parameters, or a fact about a name.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import enum
import importlib
import inspect
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

SNAPSHOT = Path(__file__).parents[1] / "tests/released/public_api.txt"
MODULES = (
    "mmrewrite",
    "mmrewrite.runtime",
    "mmrewrite.plugins",
    "mmrewrite.rewriters.onnx_builder",
    "mmrewrite.graph",
    "mmrewrite.source",
    "mmrewrite.quantization",
    "mmrewrite.quantization.quant_nn",
    "mmrewrite.testing",
    "mmrewrite.backend_contract",
    "mmrewrite.compat",
    "mmrewrite.utils",
    "mmrewrite.libraries.openmmlab",
)
# Members that only mmrewrite's own stages call, by their class's name.
INTERNAL = {
    "Captured": {"__init__"},
    "Environment": {"of", "without"},
    "GraphContext": {"results", "value"},
    "OperatorCall": {"run"},
    "OperatorRegistry": {"register_capture"},
    "PartReport": {"count_operators"},
    "Registry": {"apply", "lower", "order", "resolve"},
    "Runner": {"__init__"},
    "TargetRecord": {"fire", "set_aside"},
    "Value": {"given", "inner"},
}  # fmt: skip
_BOILERPLATE = {
    "__annotate_func__", "__copy__", "__deepcopy__", "__delattr__", "__eq__", "__format__",
    "__getnewargs__", "__getstate__", "__hash__", "__init__", "__init_subclass__", "__new__",
    "__post_init__", "__reduce__", "__replace__", "__repr__", "__setattr__", "__setstate__",
    "__str__",
}  # fmt: skip
Parameter = inspect.Parameter


def exported() -> dict[str, Any]:
    """Return what the public modules list in `__all__`, by dotted name."""
    modules = map(importlib.import_module, MODULES)
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }


def handed_out() -> dict[str, Any]:
    """Use the package, and return the objects that it gives to users, rules and plugins.

    They are found by use and not by import, as their classes are free to move.
    """
    import torch

    import mmrewrite
    from mmrewrite import graph, plugins, quantization, testing

    found: dict[str, Any] = {}

    class Model(torch.nn.Module):
        def forward(self, x):
            y = torch.tanh(x).softmax(1).cumsum(1).atan()
            return y if x.sum() > 0 else -y

    def chunked(x):
        return x.cos() if x.shape[0] < 30 else torch.cat([part.cos() for part in x.split(10)])

    class Built(Exception):
        pass

    class Spy(plugins.Backend, plugins.Checker):
        def build(self, captured, folder, options):
            found["Captured"] = captured
            raise Built

        def open(self, folder, artifact, threads=None):
            raise NotImplementedError

        def check(self, env):
            found["Environment"] = env
            return True

    def function_rule(rewriter, x):
        found["Rewriter"] = rewriter
        return rewriter.origin_func(x)

    def source_rule(rewriter, tree):
        found["SourceRewriter"] = rewriter

    def graph_rule(rewriter, model):
        found["GraphRewriter"] = rewriter
        return 0

    def decomposition(call, x):
        found["OperatorCall"] = call
        return NotImplemented

    def translation(g, x, dim):
        found["Translator"] = g
        return g.stock(x, dim)

    def symbolic(wrapper, g, x):
        found["GraphContext"], found["SymbolicValue"] = g, x
        return g.op("Atan", x)

    x = torch.linspace(-1, 2, 12).view(3, 4)
    with (
        tempfile.TemporaryDirectory() as folder,
        testing.isolated_rules(keep="mmrewrite"),
        mock.patch.dict("mmrewrite.core.catalog.BACKENDS"),
        warnings.catch_warnings(action="ignore"),
    ):
        plugins.register_backend("spy", "program", Spy)
        with contextlib.suppress(Built, mmrewrite.ExportError):
            mmrewrite.export(torch.nn.ReLU(), (x,), work_dir=folder, backend="spy", check=False)
        functions, operators = mmrewrite.FUNCTION_REWRITERS, mmrewrite.OPERATOR_REWRITERS
        functions.register_rewriter("torch.tanh", extra_checkers=Spy("spy"))(function_rule)
        mmrewrite.SOURCE_REWRITERS.register_rewriter("torch.nn.Softsign.forward")(source_rule)
        mmrewrite.GRAPH_REWRITERS.register_pass("onnx")(graph_rule)
        operators.register_decomposition("tanh")(decomposition)
        operators.register_translation("cumsum")(translation)
        mmrewrite.SYMBOLICS_REGISTER.register_symbolic("atan", is_pytorch=True)(symbolic)
        plain = {"rewrite_config": {"disable": ["control_flow_*"]}}  # or the branch is an If
        sized = mmrewrite.export(chunked, (x,), work_dir=folder, dynamic_axes=[{0: "n"}], cfg=plain)
        result = mmrewrite.export(Model(), (x,), work_dir=folder)
        runner = mmrewrite.load(folder)

    report, linear = result.report, torch.nn.Sequential(torch.nn.Linear(4, 2))
    quantized = quantization.quantize(linear, [(x,)], max_error=1.0).quantization_report
    return {
        "Runner": runner,
        "ExportResult": result,
        "Report": report,
        "Stage": report.stages[0],
        "Section": report.sections[0],
        "PartReport": report.parts[0],
        "CheckResult": report.check,
        "ProbeResult": report.check.probes[0],
        "AssumptionResult": sized.report.check.assumptions[0],
        "BranchResult": report.check.branches[0],
        "RuleReport": mmrewrite.RewriterContext().report,
        "RuleRecord": report.rules["function_rule"],
        "TargetRecord": report.rules["function_rule"].targets[0],
        **dict(sorted(found.items())),
        "Query": graph.trace_module(linear, x).graph.get_node_by_name("*"),
        "QuantizationReport": quantized,
        "LayerResult": quantized.layers["0"],
        "PatchSite": quantization.list_patch_sites(torch.nn.TransformerEncoderLayer)[0],
    }


def members(kind: type) -> dict[str, Any]:
    """Return the public methods and attributes that mmrewrite's own classes give `kind`.

    An attribute that only instances have maps to None.
    """
    found: dict[str, Any] = {}
    for owner in filter(_is_ours, reversed(kind.__mro__)):
        found = dict.fromkeys([*inspect.get_annotations(owner), *_assigned(owner)]) | found
        found |= vars(owner)
    hidden = {name for owner in kind.__mro__ for name in INTERNAL.get(owner.__name__, ())}
    return {
        name: member
        for name, member in found.items()
        if name not in hidden and (not name.startswith("_") or _is_operator(name, member))
    }


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "mmrewrite"


def _is_operator(name: str, member: Any) -> bool:
    return name.endswith("__") and inspect.isfunction(member) and name not in _BOILERPLATE


def _assigned(kind: type) -> list[str]:
    """Return the attributes that the class's methods set on `self`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    except OSError:  # it was made by a call
        return []
    return [
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", "") == "self"
    ]


class Text(str):
    """Code, which a signature shows without quotes."""

    __repr__ = str.__str__


def literal(value: Any) -> Any:
    """Spell a default as a literal, or as `...` if it has none."""
    if value is Parameter.empty:
        return value
    text = repr(value.value if isinstance(value, enum.Enum) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        text = "..."
    return Text(text)


def parameters(function: Any, is_method: bool = False) -> str:
    """Return `(x, y=1)`: the parameters without their annotations, and without `self`."""
    given = list(inspect.signature(function).parameters.values())[is_method:]
    plain = [Parameter(item.name, item.kind, default=literal(item.default)) for item in given]
    return str(inspect.Signature(plain))


def constructor(kind: type) -> str:
    """Return the parameters of a class, or "" if users don't make one with arguments of ours."""
    is_internal = "__init__" in INTERNAL.get(kind.__name__, ())
    if is_internal or issubclass(kind, enum.Enum) or not _is_ours(kind):
        return ""
    try:
        return parameters(kind)
    except ValueError:
        return ""


def method(member: Any) -> str:
    """Return the parameters of a member of a class, or "" if it is no method."""
    function = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
    if not inspect.isfunction(function):
        return ""
    return parameters(function, is_method=not isinstance(member, staticmethod))


def _lines_of(name: str, value: Any, names: dict[int, str]) -> Iterator[str]:
    if inspect.isfunction(value):
        yield name + parameters(value)
        return
    is_class = isinstance(value, type)
    yield name + (constructor(value) if is_class else "")
    kind = value if is_class else type(value)
    for base in kind.__mro__[1:] if is_class else ():
        if id(base) in names or (base.__module__.startswith("torch") and base.__name__[0] != "_"):
            yield f"{name} is a {names.get(id(base), base.__name__)}"
    for key, member in members(kind).items():
        is_named = not key.endswith("__") or key == "__call__"
        yield f"{name}.{key}{method(member) if is_named else ''}"
        if isinstance(member, enum.Enum):
            yield f"{name}.{key} equals {member.value!r}"
    if is_class and inspect.isabstract(kind):  # a new abstract method is a new required parameter
        yield f"{name} subclass(*, {', '.join(sorted(kind.__abstractmethods__))})"


def _command_lines() -> Iterator[str]:
    """Describe each command as a call, with its flags as keywords."""
    from mmrewrite.cli.main import main

    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as shown,
        contextlib.suppress(SystemExit),
    ):
        main(["--help"])
    root = shown.call_args.args[0]
    commands = next(action.choices for action in root._actions if action.choices)
    for parser in (root, *commands.values()):
        positional, flags = [], []
        for action in parser._actions:
            label = max(action.option_strings, key=len, default=f"argument {len(positional) + 1}")
            is_optional = not action.required or action.nargs in ("?", "*")
            default = f"={literal(action.default)}" if is_optional else ""
            if not action.option_strings:
                positional.append(f"argument_{len(positional) + 1}{default}")
            elif action.required:
                flags.append(label.lstrip("-").replace("-", "_"))
            else:
                yield f"{parser.prog} {label}(default{default})"
            yield from (f"{parser.prog} {flag}" for flag in action.option_strings if flag != label)
            yield f"{parser.prog} {label} takes {1 if action.nargs is None else action.nargs}"
            if isinstance(action, (argparse._AppendAction, argparse._CountAction)):
                yield f"{parser.prog} {label} may be repeated"
            yield from (f"{parser.prog} {label} may be {choice}" for choice in action.choices or ())
        keywords = ["*", *flags] if flags else []
        yield f"{parser.prog}({', '.join([*positional, '/'][: len(positional) * 2] + keywords)})"


def surface(objects: dict[str, Any]) -> list[str]:
    """Describe the public modules, the commands, and `objects`, the result of `handed_out`."""
    public = exported()
    names = {id(value): name for name, value in reversed(public.items())}
    lines = [*_command_lines()]
    for name, value in (public | objects).items():
        lines += _lines_of(name, value, names)
    return sorted(set(lines))


def _by_name(lines: list[str]) -> dict[str, str]:
    return {name: bracket + rest for name, bracket, rest in (x.partition("(") for x in lines)}


def _signature(text: str) -> inspect.Signature:
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {"__builtins__": {}}))


def _broken_calls(old: inspect.Signature, new: inspect.Signature) -> Iterator[str]:
    """Say why a call that fits `old` might fail or mean something else under `new`."""
    now = list(new.parameters.values())
    matched = set()
    for index, before in enumerate(old.parameters.values()):
        if before.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            after = next((item for item in now if item.kind is before.kind), None)
        elif before.kind is Parameter.POSITIONAL_ONLY:
            after = now[index] if index < len(now) else None
        else:
            after = new.parameters.get(before.name)
        if after is None:
            yield f"{before.name} is gone"
            continue
        matched.add(after.name)
        if after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{before.name} is now {after.kind.description}"
        elif before.kind < Parameter.KEYWORD_ONLY and now.index(after) != index:
            yield f"{before.name} has moved"
        elif before.default is not Parameter.empty and repr(before.default) != repr(after.default):
            yield f"{before.name} has lost its default, {before.default!r}"
    for item in now:
        is_variadic = item.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if item.name not in matched and item.default is Parameter.empty and not is_variadic:
            yield f"{item.name} is new and has no default"


def breaks(released: list[str], current: list[str]) -> list[str]:
    """List what a program that was written against `released` would miss in `current`."""
    now, found = _by_name(current), []
    for name, old in _by_name(released).items():
        if name not in now:
            found.append(f"{name}: gone")
        elif old and not now[name]:
            found.append(f"{name}: can no longer be called")
        elif old:
            found += [f"{name}: {why}" for why in _broken_calls(*map(_signature, (old, now[name])))]
    return found


def read_snapshot() -> list[str]:
    return SNAPSHOT.read_text(encoding="utf-8").splitlines()


def main() -> str | None:
    released, current = read_snapshot(), surface(handed_out())
    if broken := breaks(released, current):
        return "\n".join(["These are released, and must stay as they were:", *broken])
    SNAPSHOT.write_text("\n".join(current) + "\n", encoding="utf-8")
    print("\n".join(sorted({*current} - {*released})) or "Nothing is new.")
    return None


if __name__ == "__main__":
    sys.exit(main())
