"""Helpers for testing rules: isolation, and assertions on what a rule did and left behind."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from mmrewrite.comparison import identical
from mmrewrite.core.plugins import load_plugins
from mmrewrite.core.registry import all_rules, set_aside_rules
from mmrewrite.core.rule import Rule
from mmrewrite.core.targets import TargetMissing, find
from mmrewrite.errors import RuleError, did_you_mean
from mmrewrite.rewriters.context import RewriterContext
from mmrewrite.rewriters.onnx_export import set_aside_extra_symbolics
from mmrewrite.runtime.structure import NUMBERS, children, constant, is_array

__all__ = ["assert_fired", "assert_no_trace", "assert_same_results", "isolated_rules"]


@contextlib.contextmanager
def isolated_rules(keep: str | Sequence[str] = ()) -> Iterator[None]:
    """Within the block, start from no rules, not even built-in ones. Restore them all on exit.

    `keep` names modules or packages whose rules stay, such as the plugin under test. Backends stay.
    """
    load_plugins()  # now, or their rules would be declared inside and forgotten on exit
    names = [keep] if isinstance(keep, str) else keep
    kept = [rule for name in names for rule in _rules_in(name)]
    with set_aside_rules(), set_aside_extra_symbolics():
        for rule in kept:
            conditions = (rule.backend, rule.ir, rule.checkers, rule.optional, rule.changes_results)
            rule.registry.declare(rule.target, *conditions, **rule.options)(rule.body)
        yield


def _rules_in(package: str) -> list[Rule]:
    rules = [rule for rule in all_rules() if f"{rule.module}.".startswith(f"{package}.")]
    if not rules:
        raise RuleError(f"{package!r} has declared no rules. Import it first.")
    return rules


def assert_fired(outcome: Any, rule: Any, calls: int | None = None) -> None:
    """Assert that `rule` fired, and exactly `calls` times if that is given.

    `outcome` is a context, an export's result, or the report of either. `rule` is the decorated
    function or class, or its name.
    """
    __tracebackhide__ = True
    records = getattr(outcome, "report", outcome).rules
    name = rule if isinstance(rule, str) else rule.__name__
    record = records.get(f"{getattr(rule, '__module__', '')}.{name}") or records.get(name)
    if record is None:
        raise AssertionError(f"There is no rule {name!r}.{did_you_mean(name, records)}")
    if record.status != "fired":
        raise AssertionError(f"The rule {name} is {record.status}: {record.reason}.")
    if calls not in (None, record.calls):
        raise AssertionError(f"The rule {name} was called {record.calls} times, not {calls}.")


def assert_same_results(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | None = None,
    cfg: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> RewriterContext:
    """Assert that a module or function gives the same results with the rules as without.

    `rtol` and `atol` are those of `torch.testing.assert_close`. Returns the context, for
    `assert_fired`. Symbolic, operator and graph rules act only in `export()`, so test them there.
    """
    __tracebackhide__ = True

    def call(function: Any) -> Any:
        own_args, own_kwargs = copy.deepcopy((args, dict(kwargs or {})))
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return function(*own_args, **own_kwargs)

    module = model if isinstance(model, torch.nn.Module) else None
    expected = call(model)
    with RewriterContext(cfg, backend, model=module) as context:
        actual = call(model if module is None else context.model)
    fired = ", ".join(record.name for record in context.report.fired())
    torch.testing.assert_close(
        _comparable(actual),
        _comparable(expected),
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda detail: f"The results changed under {fired or 'no rule'}. {detail}",
    )
    return context


def _comparable(value: Any) -> Any:
    """Turn a result into the lists, dicts, tensors and numbers that `assert_close` takes."""
    if (items := children(value)) is not None:
        inner = {key: _comparable(item) for key, item in items.items()}
        return list(inner.values()) if isinstance(value, Sequence) else inner
    is_numeric = value is None or is_array(value) or isinstance(value, NUMBERS)
    return value if is_numeric else list(str(constant(value)).encode())


@contextlib.contextmanager
def assert_no_trace(model: torch.nn.Module | None = None) -> Iterator[None]:
    """Assert that the block leaves the rules' targets, torch's modes and `model` as they were."""
    __tracebackhide__ = True
    rules = all_rules()
    found = _global_state(rules)
    before = {**found, **_model_state(model)}
    yield
    now = _global_state(rules)  # has further targets if the block imported their library
    after = {**{key: now.get(key) for key in found}, **_model_state(model)}
    changed = [key for key in {**before, **after} if not _same(before.get(key), after.get(key))]
    if changed:
        raise AssertionError(f"These were left changed: {', '.join(changed)}.")


def _global_state(rules: Sequence[Rule]) -> dict[str, Any]:
    state: dict[str, Any] = {
        "grad mode": torch.is_grad_enabled(),
        "default dtype": torch.get_default_dtype(),
        "torch function mode": torch.overrides.has_torch_function((torch.empty(0),)),
    }
    for rule in rules:
        with contextlib.suppress(TargetMissing):
            target = rule.target
            if isinstance(target, str):
                target = find(target, may_import=not rule.module.startswith("mmrewrite.")).value
            function = getattr(target, "__func__", None) or getattr(target, "fget", target)
            symbolic = inspect.getattr_static(target, "symbolic", None)
            state[rule.label] = (function, getattr(function, "__code__", None), symbolic)
    return state


def _model_state(model: torch.nn.Module | None) -> dict[str, Any]:
    if model is None:
        return {}
    state: dict[str, Any] = {
        f"model.{name}": value.clone() if isinstance(value, torch.Tensor) else value
        for name, value in (*model.named_buffers(), *model.named_parameters())
    }
    for name, module in model.named_modules(prefix="model", remove_duplicate=False):
        state[name] = (module, type(module))
        state |= {f"{name}.{key}": value for key, value in vars(module).items()}
    return state


def _same(before: Any, after: Any) -> bool:
    if before is after:
        return True
    if isinstance(before, torch.Tensor) and isinstance(after, torch.Tensor):
        return identical(before, after)
    return type(before) is type(after) and bool(before == after)
