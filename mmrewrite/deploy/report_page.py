"""Draw a report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import jinja2

from mmrewrite.core.sections import Panel

LOWEST, HIGHEST = -9, 1  # the error plot's range, as powers of ten


def render(report: Mapping[str, Any], panels: Sequence[Sequence[Panel]] = ()) -> str:
    """`report` is the content of `report.json`, and `panels` has those of each of its sections."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mmrewrite.deploy", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(position=_position, figure=_figure)
    return environment.get_template("report.html").render(
        report=report,
        sections=list(zip_longest(report["sections"], panels)),
        powers=range(LOWEST, HIGHEST + 1),
    )


def _position(error: float | None) -> float:
    """Place an error on the plot, from 0 to 100. None stands for an infinite one."""
    power = HIGHEST if error is None else math.log10(max(error, 10.0**LOWEST))
    return round(100 * (min(power, HIGHEST) - LOWEST) / (HIGHEST - LOWEST), 2)


def _figure(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
    return "n/a" if value is None else value
