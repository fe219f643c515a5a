"""Choose, for each target, the one rule that applies in an environment."""

from __future__ import annotations

import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.environment import Environment
from mmrewrite.core.plugins import Tier, plugin_of
from mmrewrite.core.registry import Registry
from mmrewrite.core.report import RuleReport, TargetRecord, unique_names
from mmrewrite.core.rule import DEFAULT, Rule
from mmrewrite.core.targets import LibraryAbsent, TargetMissing
from mmrewrite.errors import ConfigError, RuleError, did_you_mean

_REPLAY = "a replay"  # the pattern that the report gives for a rule which the check switched off

# Stored configs disable rules by `module.name`, so a module that moves keeps its former name too.
_FORMER_MODULES = {
    "mmrewrite.libraries.": "mmrewrite.rules.",
    "mmrewrite.backends.openvino.rules.common_operators.": "mmrewrite.rules.backends.openvino.",
    "mmrewrite.backends.openvino.rules.": "mmrewrite.rules.backends.openvino_",
    "mmrewrite.backends.tensorrt.rules.dtypes.": "mmrewrite.backends.tensorrt.rules.",
    "mmrewrite.backends.tensorrt.rules.topk.": "mmrewrite.backends.tensorrt.rules.",
    **{
        f"mmrewrite.backends.{backend}.rules.": f"mmrewrite.rules.backends.{backend}."
        for backend in ("executorch", "onnxruntime", "tensorrt")
    },
}


class Binding(NamedTuple):
    """A selected rule, its resolved target, and the record on which to count its calls."""

    rule: Rule
    target: Any
    record: TargetRecord


@dataclass(frozen=True)
class Plan:
    bindings: dict[Registry, list[Binding]]  # in the order in which registries apply
    report: RuleReport


def select(rules: Sequence[Rule], env: Environment, *, lenient: bool = False) -> Plan:
    """Make the plan for `env`. If `lenient`, missing targets and ties are reported, not raised."""
    _check_backend(rules, env.backend)
    disabled = _disabled(rules, env)
    records = [TargetRecord(rule) for rule in rules]
    rivals: dict[Registry, dict[Hashable, list[Binding]]] = defaultdict(dict)
    for record in records:
        rule = record.rule
        if rule.definition in disabled:
            record.set_aside("disabled", f"it matches {disabled[rule.definition]!r} in disable")
        elif reason := _unmet_condition(rule, env):
            record.set_aside("skipped", reason)
        else:
            try:
                key, value = rule.registry.resolve(rule, tier_of(rule) is not Tier.BUILTIN)
            except TargetMissing as error:
                _note_missing(record, error, env.strict, lenient)
            else:
                rivals[rule.registry].setdefault(key, []).append(Binding(rule, value, record))
    chosen = {
        registry: [few[0] if len(few) == 1 else _winner(few, lenient) for few in by_target.values()]
        for registry, by_target in sorted(rivals.items(), key=lambda item: item[0].order)
    }
    return Plan(chosen, RuleReport(records))


def tier_of(rule: Rule) -> Tier:
    plugin = plugin_of(rule.module)
    return plugin.tier if plugin else Tier.USER


def left_out_of_replay(plan: Plan, env: Environment) -> list[Rule]:
    """Return the users' and plugins' rules that only `env.without` keeps from applying."""
    records = (record for rule in plan.report.rules.values() for record in rule.targets)
    rules = (r.rule for r in records if r.status == "disabled" and repr(_REPLAY) in r.reason)
    theirs = (rule for rule in rules if tier_of(rule) is not Tier.BUILTIN)
    return [rule for rule in theirs if not _unmet_condition(rule, env)]


def _check_backend(rules: Sequence[Rule], backend: str) -> None:
    if backend == DEFAULT or backend in BACKENDS:
        return
    known = {*BACKENDS, *(rule.backend for rule in rules)}
    if backend not in known:
        hint = did_you_mean(backend, known) or f" Use one of {', '.join(sorted(known))}."
        raise RuleError(f"No backend or rule has the name {backend!r}.{hint}")


def _disabled(rules: Sequence[Rule], env: Environment) -> dict[tuple[str, str], str]:
    """Map each definition that is switched off to the pattern that did it."""
    names = unique_names(rules) if env.disable else {}
    disabled = dict.fromkeys(env.without, _REPLAY)
    for pattern in env.disable:
        matches = [d for d, name in names.items() if _matches(name, pattern)]
        if not matches or "*" in pattern:  # only rules that share a name are named by module
            matches += [
                rule.definition
                for rule in rules
                if _matches(rule.name, pattern) or _matches(f"{rule.module}.{rule.name}", pattern)
            ]
        if not matches:
            message = f"No rule matches {pattern!r} in rewrite_config.disable."
            message += did_you_mean(pattern, names.values())
            if env.strict:
                raise ConfigError(message)
            warnings.warn(message, stacklevel=2)
        disabled.update(dict.fromkeys(matches, pattern))
    return disabled


def _matches(name: str, pattern: str) -> bool:
    now = next((now for now in _FORMER_MODULES if name.startswith(now)), None)
    return fnmatch.fnmatchcase(name, pattern) or (
        now is not None and _matches(_FORMER_MODULES[now] + name.removeprefix(now), pattern)
    )


def _unmet_condition(rule: Rule, env: Environment) -> str | None:
    if rule.backend not in (DEFAULT, env.backend):
        return f"it is for backend {rule.backend}"
    if rule.ir not in (DEFAULT, env.ir):
        return f"it is for ir {rule.ir}, not {env.ir}"
    plugin = plugin_of(rule.module)
    if plugin and plugin.tier is Tier.PLUGIN:
        if plugin.error:
            return f"its plugin {plugin.name} failed to import"
        if plugin.is_blocked(env.block_plugins):
            return f"its plugin {plugin.name} is blocked"
    for checker in rule.checkers:
        if not checker.check(env):
            return f"{checker!r} does not hold"
    return None


def _note_missing(record: TargetRecord, error: TargetMissing, strict: bool, lenient: bool) -> None:
    rule = record.rule
    required = tier_of(rule) is Tier.USER and not rule.optional
    if isinstance(error, LibraryAbsent) and not required:
        record.set_aside("skipped", str(error))
        return
    record.set_aside("missing", str(error))
    if (required or strict) and not lenient:
        remedy = "mark the rule optional=True" if required else "disable the rule"
        raise RuleError(
            f"The rule {rule} can't find its target {rule.label!r}: {error} "
            f"Correct the name, or {remedy}."
        ) from None


def _rank(rule: Rule) -> tuple[int, bool, int]:
    return tier_of(rule), rule.backend != DEFAULT, len(rule.checkers) + (rule.ir != DEFAULT)


def _winner(bindings: list[Binding], lenient: bool) -> Binding:
    best = max(reversed(bindings), key=lambda binding: _rank(binding.rule))
    for rule, _, record in bindings:
        if rule is best.rule:
            continue
        tied = _rank(rule) == _rank(best.rule) and rule.definition != best.rule.definition
        if tied and not lenient:
            raise RuleError(
                f"The rules {rule} and {best.rule} both rewrite {rule.label}, and neither is more "
                "specific. Remove one, give one a backend or a condition, or disable one."
            )
        record.set_aside("shadowed", f"{best.rule.name} {_advantage(best.rule, rule)}")
    return best


def _advantage(winner: Rule, loser: Rule) -> str:
    reasons = (
        "is a user's rule" if tier_of(winner) is Tier.USER else "is a plugin's rule",
        f"is specific to {winner.backend}",
        "has more conditions",
    )
    for reason, ours, theirs in zip(reasons, _rank(winner), _rank(loser), strict=True):
        if ours > theirs:
            return reason
    if winner.definition == loser.definition:
        return "covers this target under another name"
    return "ties with it, which is an error on activation"
