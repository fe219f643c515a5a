"""What the report says about a pipeline: its parts, their variants and axes, and the whole."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import nn

from mmrewrite.core.sections import Section, add_section
from mmrewrite.deploy.pipeline.end_to_end import Comparison
from mmrewrite.deploy.pipeline.parts import Site
from mmrewrite.deploy.pipeline.recording import Run
from mmrewrite.deploy.pipeline.sampling import differences
from mmrewrite.deploy.pipeline.variants import RecordedVariant
from mmrewrite.errors import first_few

_Overview = functools.partial(Section, is_overview=True)


def add_sections(variants: Sequence[RecordedVariant], before: Run, after: Comparison) -> None:
    """`before` is the scenario's run in PyTorch."""
    by_site: dict[Site, list[RecordedVariant]] = {}
    for variant in variants:
        by_site.setdefault(variant.site, []).append(variant)
    runs = {"PyTorch": before, "deployed": after.run}
    rows = [
        {
            "part": site.path,
            "precision": own[0].request.config.build.precision,
            "variants": len(own),
            "calls": sum(variant.calls for variant in own),
            **{name: _share(run.seconds.get(site.path, 0), run) for name, run in runs.items()},
        }
        for site, own in by_site.items()
    ]
    rest = {name: _share(run.total - sum(run.seconds.values()), run) for name, run in runs.items()}
    text = [
        after.summary,
        f"The scenario took {before.total:.3g} s in PyTorch and {after.run.total:.3g} s deployed. "
        "These are single, first runs.",
        *(
            f"The hooks of {site.path} itself stay in Python, and are not in its files."
            for site in by_site
            if _has_hooks(site)
        ),
    ]
    rows.append({"part": "the rest of the application", **rest})
    add_section(_Overview("Pipeline", text, rows, not_run=[after.gap] if after.gap else []))
    rows = [_variant(variant, own) for own in by_site.values() for variant in own]
    add_section(_Overview("Variants", rows=rows))
    rows = [
        {"variant": variant.name, "axis": name, "of": _places(variant, name), "why": reason}
        for variant in variants
        for name, reason in variant.reasons.items()
    ]
    text = ["Every other size is fixed. Vary it in the scenario, or name it in dynamic_axes."]
    add_section(_Overview("Dynamic axes", text, rows))


def _share(seconds: float, run: Run) -> str:
    seconds = max(seconds, 0)
    return f"{1000 * seconds:,.1f} ms, {seconds / max(run.total, 1e-9):.0%}"


def _has_hooks(site: Site) -> bool:
    is_module = isinstance(site.owner, nn.Module) and site.attribute == "forward"
    return is_module and bool(site.owner._forward_hooks or site.owner._forward_pre_hooks)


def _variant(variant: RecordedVariant, siblings: Sequence[RecordedVariant]) -> dict[str, object]:
    paths = differences([each.described for each in siblings])
    traits = [f"{p} is {variant.described[p]}" for p in paths if p in variant.described]
    changed = list(dict.fromkeys(c.at.partition(".")[0] for c in variant.expected.effects.changes))
    return {
        "variant": variant.name,
        "part": variant.site.path,
        "calls": variant.calls,
        "for calls in which": first_few(traits, 3, "; ")
        or ("the others don't fit" if paths else ""),
        "changes in place": first_few(changed, 3),
    }


def _places(variant: RecordedVariant, axis: str) -> str:
    by_input = variant.request.dynamic_axes.items()
    places = [f"{name}[{n}]" for name, own in by_input for n, a in own.items() if a.name == axis]
    return first_few(places, 3)
