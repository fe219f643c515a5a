"""The state of an installation: versions, backends, plugins, and rules that have gone stale."""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Iterator
from typing import Any

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.conditions import installed_version
from mmrewrite.core.environment import Environment
from mmrewrite.core.plugins import Tier, installed_plugins, load_plugins, plugin_of
from mmrewrite.core.progress import report_progress
from mmrewrite.core.registry import all_rules
from mmrewrite.core.rule import Rule
from mmrewrite.core.targets import LibraryAbsent, TargetMissing, find
from mmrewrite.errors import RewriteError, summarize
from mmrewrite.inspection.signatures import misfit
from mmrewrite.rules.conditions import CodeLooksLike
from mmrewrite.torch_compat.operators import operator_names

_LIBRARIES = ("torch", "torchvision", "onnx", "onnxscript", "onnx-ir", "mmengine", "numpy")
_MODEL_LIBRARIES = ("timm", "transformers")


def examine(cfg: Any = None) -> dict[str, Any]:
    """Describe the installation as JSON. `ok` is false if a plugin, backend or rule is broken."""
    env = Environment.of(cfg)
    load_plugins(env.block_plugins)
    report_progress("Looking for the backends")
    backends = {name: _backend(name) for name in BACKENDS}
    plugins = _plugins(env)
    report_progress("Finding each rule's target")
    problems = list(_stale_rules())
    broken = any(each["status"] == "broken" for each in (*backends.values(), *plugins.values()))
    return {
        "ok": not broken and not problems,
        "versions": {
            "python": platform.python_version(),
            "mmrewrite": mmrewrite.__version__,
            **{name: installed_version(name) for name in (*_LIBRARIES, *_MODEL_LIBRARIES)},
        },
        "backends": backends,
        "plugins": plugins,
        "rules_examined": len(all_rules()),
        "rule_problems": problems,
    }


def _backend(name: str) -> dict[str, Any]:
    try:
        backend = get_backend(name)
        reason = backend.why_unavailable()
        versions = [f"{lib} {v}" for lib in backend.requires if (v := installed_version(lib))]
    except RewriteError as error:
        return {"status": "broken", "precisions": [], "detail": str(error)}
    if (
        backend.extra
        and backend.extra not in backend.requires
        and not installed_version(backend.extra)
    ):
        versions.append(f"without {backend.extra} itself, so its own steps are reported as not run")
    return {
        "status": "unavailable" if reason else "usable",
        "precisions": list(backend.precisions),
        "detail": reason or ", ".join(versions),
    }


def _plugins(env: Environment) -> dict[str, dict[str, Any]]:
    return {
        plugin.name: {
            "status": "blocked"
            if plugin.is_blocked(env.block_plugins)
            else ("broken" if plugin.error else "loaded"),
            "package": plugin.package,
            "detail": plugin.error or "",
        }
        for plugin in installed_plugins()
        if plugin.tier is Tier.PLUGIN
    }


def _stale_rules() -> Iterator[dict[str, str]]:
    rules = all_rules()
    for done, rule in enumerate(rules):
        report_progress("Finding each rule's target", done, len(rules))
        own = Environment.of(None, rule.backend)
        conditions = [each for each in rule.checkers if not isinstance(each, CodeLooksLike)]
        if all(each.check(own) for each in conditions) and (problem := _problem(rule, own)):
            yield {
                "rule": rule.name,
                "target": rule.label,
                "problem": problem,
                "location": rule.location,
            }


def _problem(rule: Rule, env: Environment) -> str | None:
    namespace, qualified, _ = rule.label.partition("::")
    if qualified and plugin_of(rule.module) and not operator_names(namespace):
        return None  # a library declares its operators only when a model of its own needs them
    try:
        for expected in (each for each in rule.checkers if isinstance(each, CodeLooksLike)):
            find(expected.function)
            if not expected.check(env):
                return "its signature doesn't fit: the target's parameters or code have changed"
        target = rule.registry.resolve(rule, True)
    except LibraryAbsent as error:
        required = plugin_of(rule.module) is None and not rule.optional
        library = rule.label.partition(".")[0]
        installed = library.isidentifier() and importlib.util.find_spec(library) is not None
        return f"its target can't be reached: {error}" if required or installed else None
    except TargetMissing as error:
        return f"its target has vanished: {error}"
    except Exception as error:
        return f"its target can't be examined: {summarize(error)}"
    reason = misfit(rule, target.value)
    return reason and f"its signature doesn't fit: {reason}"
