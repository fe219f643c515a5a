"""Show the marks and submodules at which a model can be cut, in the order of their calls."""

from __future__ import annotations

import argparse
import fnmatch
from typing import TYPE_CHECKING, Any

from mmrewrite.cli import options
from mmrewrite.cli.terminal import Terminal
from mmrewrite.errors import ConfigError, ExportError, first_few, summarize

if TYPE_CHECKING:
    from mmrewrite.deploy.partition.survey import Call, Survey

_SHOWN = 3  # tensors in one cell of the table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="NAME", nargs="?", help="show only this path or glob, and what is in it"
    )
    parser.add_argument(
        "--depth", type=int, default=2, help="levels of submodules to show (default 2)"
    )
    options.add_model_options(parser)
    options.add_config_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    if args.depth < 0:
        raise ConfigError(f"--depth must be 0 or more, not {args.depth}.")
    with terminal.working():
        from mmrewrite.capture.inputs import Inputs
        from mmrewrite.capture.model_state import in_eval_mode
        from mmrewrite.deploy.partition.survey import Survey
        from mmrewrite.rewriters.context import RewriterContext

        config = options.config_from(args, terminal)
        model = options.model_from(args, terminal, config)
        example = options.example_from(config, model, args.input)
        with in_eval_mode(model.module), RewriterContext(config.raw, config.backend):
            survey = Survey(model.module, Inputs(example.args, dict(example.kwargs)))
    calls = _chosen(survey, args.name, args.depth)
    repeated = {call.site for call in survey.calls if call.index}
    rows = [_row(call, call.site in repeated) for call in calls]
    if args.json:
        terminal.json({"cuts": rows})
    else:
        terminal.table(
            [{**row, **{key: _cell(row[key]) for key in ("input", "output")}} for row in rows]
        )
        terminal.print(
            f"\n{len(rows)} of {len(survey.calls) - 1} calls; give a NAME or --depth for others. "
            "In partition_config, start and end are NAME:input or NAME:output."
        )
    if survey.error:
        raise ExportError(f"The model failed after these calls ({summarize(survey.error)}).")


def _chosen(survey: Survey, name: str | None, depth: int) -> list[Call]:
    """Every mark is shown, however deep it is."""
    calls = survey.calls[1:]
    if name is None:
        return [call for call in calls if call.mark or call.depth <= depth]
    inside = [
        call
        for call in calls
        if any(fnmatch.fnmatchcase(call.site.name, pattern) for pattern in (name, f"{name}.*"))
    ]
    if not inside and not survey.error:
        raise ConfigError(f"The model calls no mark or submodule {name!r}.{survey.nearest(name)}")
    top = min((call.depth for call in inside), default=0)
    return [call for call in inside if call.mark or call.depth <= top + depth]


def _row(call: Call, is_repeated: bool) -> dict[str, Any]:
    name = f"{call.site.name}[{call.index}]" if is_repeated else call.site.name
    return {"name": name, "kind": call.kind, "input": call.inputs, "output": call.outputs}


def _cell(tensors: dict[str, str]) -> str:
    shown = [text.replace("float32", "").replace(", ", "x") for text in tensors.values()]
    return first_few(shown, _SHOWN, " ")
