"""Say for each rule why it wins or loses on a backend."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mmrewrite.core.activation import plan_for
from mmrewrite.core.registry import all_rules
from mmrewrite.core.report import TargetRecord
from mmrewrite.core.rule import Rule
from mmrewrite.errors import ConfigError, RuleError, did_you_mean


@dataclass(frozen=True)
class Verdict:
    """`status` is "selected", or the status that a report would give a rule that is set aside."""

    name: str
    kind: str
    target: str
    backend: str
    status: str
    reason: str
    package: str | None
    location: str


def verdicts(cfg: Any, backend: str, wanted: str | None = None) -> list[Verdict]:
    """List the rules whose target or name matches `wanted`, by substring, glob or identity."""
    plan_for(cfg, backend, lenient=True)  # loads the plugins
    rules = [rule for rule in all_rules() if wanted is None or _matches(rule, wanted)]
    if wanted is not None:
        if not rules:
            known = {name for rule in all_rules() for name in (rule.label, rule.name)}
            raise ConfigError(f"No rule or target matches {wanted!r}.{did_you_mean(wanted, known)}")
        for rule in rules:
            _key_of(rule, may_import=True)  # a built-in rule waits until its library is imported
    report = plan_for(cfg, backend, lenient=True)[1].report
    shadowed = [t for r in report.rules.values() for t in r.targets if t.status == "shadowed"]
    found = [
        Verdict(
            name,
            target.rule.registry.kind,
            target.target,
            target.rule.backend,
            *_outcome(target, shadowed),
            record.package,
            target.rule.location,
        )
        for name, record in report.rules.items()
        for target in record.targets
        if target.rule in rules
    ]
    return sorted(found, key=lambda each: (each.kind, each.target, each.status != "selected"))


def _outcome(record: TargetRecord, shadowed: list[TargetRecord]) -> tuple[str, str]:
    if record.status != "idle":
        return record.status, record.reason
    rule = record.rule
    beaten = [
        f"over {loser.rule.name}: it{loser.reason.removeprefix(rule.name)}"
        for loser in shadowed
        if loser.rule.registry is rule.registry and _key_of(loser.rule) == _key_of(rule)
    ]
    return "selected", "; ".join(beaten) or "no other rule for its target applies"


def _matches(rule: Rule, wanted: str) -> bool:
    pattern = wanted.lower() if set(wanted) & set("*?[") else f"*{wanted.lower()}*"
    if any(fnmatch.fnmatchcase(text.lower(), pattern) for text in (rule.label, rule.name)):
        return True
    if "." not in wanted or rule.label.partition(".")[0] != wanted.partition(".")[0]:
        return False
    theirs = _key_of(dataclasses.replace(rule, target=wanted), may_import=True)
    return theirs is not None and theirs == _key_of(rule)  # one target under two names


def _key_of(rule: Rule, may_import: bool = False) -> Hashable | None:
    try:
        return rule.registry.resolve(rule, may_import).key
    except RuleError:
        return None
