"""Source rules: edit the syntax tree of a function, and run the result in its place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FunctionType
from typing import Any, NamedTuple

from mmrewrite.core.activation import Activation, plan_for
from mmrewrite.core.registry import Body, Registry, Target
from mmrewrite.core.rule import DEFAULT, Rule
from mmrewrite.core.sections import Section, add_section
from mmrewrite.core.selection import Binding
from mmrewrite.core.targets import find
from mmrewrite.errors import RuleError, summarize
from mmrewrite.rewriters.functions import Rewriter, count_call
from mmrewrite.rewriters.interception import TABLE, Function, redirect
from mmrewrite.rewriters.sites import Site
from mmrewrite.source.functions import compile_function, function_tree, source_diff
from mmrewrite.source.parsing import FunctionNode, SourceError, innermost_object, ungated


class SourceRewriter(Rewriter):
    """A source rule's first argument. What it puts in `names`, the rewritten text can use."""

    def __init__(self, rule: Rule, activation: Activation, origin_func: Function):
        super().__init__(rule, activation, origin_func)
        self.names: dict[str, Any] = {}


class _Edit(NamedTuple):
    function: FunctionType | None  # None if the rule changed nothing
    diff: str


class SourceRegistry(Registry):
    """The rules that edit the syntax tree of a function."""

    kind, order = "source", 10

    def register_rewriter(
        self, func_name: object, backend: str = DEFAULT, **options: Any
    ) -> Callable[[Body], Body]:
        """Declare `rule(rewriter, tree)`, which edits the `ast.FunctionDef` of `func_name`.

        `func_name` is a dotted name, or the function or method itself. The rule edits the tree in
        place or returns another. The options are those of a function rule.
        """
        return self.declare(func_name, backend, **options)

    def diff(self, cfg: Any = None, backend: str | None = None, **options: Any) -> str:
        """Return what the source rules for a backend would change, as a unified diff."""
        activation = Activation(*plan_for(cfg, backend), options)
        edits = (_edit(binding, activation) for binding in activation.plan.bindings.get(self, ()))
        return "\n".join(edit.diff for edit in edits if edit.diff)

    def resolve(self, rule: Rule, may_import: bool) -> Target:
        """The target is the function under any decorators, which therefore go on working."""
        value, name = rule.target, None
        if isinstance(value, str):
            owner, name, value = find(value, may_import=may_import)
            if isinstance(owner, type) and name not in vars(owner):
                raise _inherited(rule, owner, name)
        try:
            function = innermost_object(value, name)
        except SourceError as error:
            raise SourceError(f"The source rule {rule} can't be applied: {error}") from None
        key = str(id(function))
        return Target(key, Site("code", key, function))

    def apply(self, bindings: Sequence[Binding], activation: Activation) -> None:
        for binding in bindings:
            function, diff = _edit(binding, activation)
            if function is None:
                binding.record.set_aside("idle", "it left the source as it was")
                continue
            counter = f"calls of {id(binding.rule)}"
            TABLE.get()[counter] = binding.record.fire
            redirect(activation.undo, binding.target, _counted(function, counter))
            _show_source(ungated(binding.target.value), function, activation.undo)
            binding.record.notes += (diff,)
            add_section(Section(f"Source rule {binding.rule.name}", code=diff))


def _inherited(rule: Rule, owner: type, name: str) -> RuleError:
    home = next((base for base in owner.__mro__ if name in vars(base)), owner)
    return RuleError(
        f"The source rule {rule} targets {rule.label}, but {owner.__name__} inherits {name} and "
        f"has no text for it. Target {home.__module__}.{home.__qualname__}.{name}, which changes "
        "every subclass, or use a function rule."
    )


def _edit(binding: Binding, activation: Activation) -> _Edit:
    rule, origin = binding.rule, ungated(binding.target.value)
    rewriter = SourceRewriter(rule, activation, origin)
    try:
        tree = function_tree(origin)
        result = rule.body(rewriter, tree)
        if result is not None and not isinstance(result, FunctionNode):
            raise SourceError(f"It must return None or an ast.FunctionDef, not {result!r}.")
        function = compile_function(result or tree, origin, rewriter.names)
        diff = source_diff(origin, result or tree)
    except SourceError as error:
        raise SourceError(f"The source rule {rule} can't be applied: {error}") from error
    except Exception as error:
        raise RuleError(f"The source rule {rule} failed ({summarize(error)}).") from error
    return _Edit(function if diff or rewriter.names else None, diff)


def _counted(function: Function, counter: str) -> Callable[[Function], Function]:
    def run_rewritten(*args: Any, **kwargs: Any) -> Any:
        count_call(counter)
        return function(*args, **kwargs)

    return lambda origin: run_rewritten


def _show_source(copy: Any, function: FunctionType, undo: ExitStack) -> None:
    """`inspect` follows `__wrapped__` from a redirected function to its copy. Lead it further."""
    shown = vars(copy).setdefault("__mmrewrite_shown__", [])
    shown.append(function)
    copy.__wrapped__ = function

    def hide() -> None:
        shown.remove(function)
        vars(copy).pop("__wrapped__", None)
        if shown:
            copy.__wrapped__ = shown[-1]

    undo.callback(hide)


SOURCE_REWRITERS = SourceRegistry()
