"""What each rule did."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mmrewrite.core.plugins import plugin_of
from mmrewrite.core.rule import Rule

# A rule with several targets takes the first of these that any of its targets has.
STATUSES = ("fired", "idle", "disabled", "shadowed", "missing", "skipped")


@dataclass(slots=True)
class TargetRecord:
    """What one rule did to one of its targets. `notes` are remarks meant for the report."""

    rule: Rule
    status: str = "idle"
    reason: str = "its target was not reached"
    calls: int = 0
    notes: tuple[str, ...] = ()

    @property
    def target(self) -> str:
        """The target's dotted name."""
        return self.rule.label

    def fire(self, note: str | None = None) -> None:
        self.calls += 1
        self.status, self.reason = "fired", "it was selected and its target was reached"
        if note and note not in self.notes:
            self.notes += (note,)

    def set_aside(self, status: str, reason: str) -> None:
        self.status, self.reason = status, reason

    def to_dict(self) -> dict[str, Any]:
        """Return the record as `report.json` has it."""
        return {
            "target": self.target,
            "backend": self.rule.backend,
            "status": self.status,
            "reason": self.reason,
            "calls": self.calls,
            "notes": list(self.notes),
        }


@dataclass
class RuleRecord:
    """What one rule did, over all of its `targets`.

    `calls` is their total. `status`, `reason` and `rule` are those of the target that got furthest.
    """

    name: str
    targets: list[TargetRecord] = field(default_factory=list)

    @property
    def _foremost(self) -> TargetRecord:
        return min(self.targets, key=lambda record: STATUSES.index(record.status))

    @property
    def rule(self) -> Rule:
        return self._foremost.rule

    @property
    def status(self) -> str:
        return self._foremost.status

    @property
    def reason(self) -> str:
        return self._foremost.reason

    @property
    def calls(self) -> int:
        return sum(record.calls for record in self.targets)

    @property
    def package(self) -> str | None:
        """The distribution that ships the rule, or None for a user's own."""
        plugin = plugin_of(self.rule.module)
        return plugin.package if plugin else None

    def to_dict(self) -> dict[str, Any]:
        """Return the record as `report.json` has it."""
        return {
            "kind": self.rule.registry.kind,
            "status": self.status,
            "reason": self.reason,
            "calls": self.calls,
            "package": self.package,
            "location": self.rule.location,
            "changes_results": self.rule.changes_results,
            "targets": [record.to_dict() for record in self.targets],
        }


class RuleReport:
    """`rules` maps each rule's name to its record, which stays current while the context runs."""

    def __init__(self, records: Sequence[TargetRecord] = ()):
        self._records = records

    @cached_property
    def rules(self) -> dict[str, RuleRecord]:
        names = unique_names(record.rule for record in self._records)
        found: dict[str, RuleRecord] = {}
        for record in self._records:
            name = names[record.rule.definition]
            found.setdefault(name, RuleRecord(name)).targets.append(record)
        return found

    def fired(self) -> list[RuleRecord]:
        """List the records of the rules that fired."""
        return [record for record in self.rules.values() if record.status == "fired"]

    def to_dict(self) -> dict[str, Any]:
        """Return the records as `report.json` has them, by name."""
        return {name: record.to_dict() for name, record in self.rules.items()}

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: {record.status}, {record.calls} calls ({record.reason})"
            for name, record in self.rules.items()
        )


def unique_names(rules: Iterable[Rule]) -> dict[tuple[str, str], str]:
    """Name each definition by its `__name__`, qualified only as far as it takes to differ.

    A user's rule keeps its plain name beside a shipped rule of the same name, so that a release
    that adds a rule renames nobody's.
    """
    namesakes: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for rule in rules:
        namesakes[rule.name].add(rule.definition)
    names = {}
    for name, definitions in namesakes.items():
        modules = [module for module, _ in definitions]
        rivals = [module for module in modules if plugin_of(module) is None] or modules
        for module, qualified in definitions:
            local = name if modules.count(module) == 1 else qualified
            names[module, qualified] = name if rivals == [module] else f"{module}.{local}"
    return names
