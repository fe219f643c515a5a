"""Score a deployment on a data set, with --model beside PyTorch.

DIR must have been deployed with --task. The data is a folder with a folder for each class, COCO
JSON, a folder with images/ and masks/, or a CSV with a header. With --model it needs no labels, and
gives the agreement of the two. A sample that can't be read is named, counted and left out.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from mmrewrite.cli import options
from mmrewrite.cli.pairs import add_task_options
from mmrewrite.cli.terminal import Terminal, one_line
from mmrewrite.errors import ConfigError

if TYPE_CHECKING:
    from mmrewrite.deploy.sources import SourcedModel
    from mmrewrite.evaluation.scoring import Agreement, Evaluation

_SKIPPED_SHOWN, _LINES_SHOWN = 20, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a work directory")
    add_task_options(parser)
    group = parser.add_argument_group("data")
    group.add_argument(
        "--data", metavar="PATH", type=Path, required=True, help="a folder, COCO JSON or a CSV"
    )
    group.add_argument(
        "--data-root",
        metavar="DIR",
        type=Path,
        help="where the images or recordings are, if not beside their annotations",
    )
    group.add_argument(
        "--columns",
        metavar="HEADING",
        nargs="+",
        default=[],
        help="the CSV's headings for the input, or the two of a pair, and then for the answer",
    )
    group.add_argument(
        "--reduce-zero-label",
        action="store_true",
        help="in masks, 0 is no class and 1 is the first, as in ADE20K",
    )
    options.add_model_options(parser, inputs=False)
    options.add_config_options(parser)


def run(args: argparse.Namespace, terminal: Terminal) -> None:
    has_model = bool(args.model or args.config)
    if not has_model and (args.checkpoint or args.checkpoint_key or args.model_options):
        raise ConfigError("--checkpoint and --model-options are for a model. Give --model too.")
    with terminal.working():
        from mmrewrite.deploy.tasks import find_task
        from mmrewrite.evaluation.samples import DataSpec
        from mmrewrite.evaluation.scoring import evaluate, open_data
        from mmrewrite.runtime.manifest import deployment_in
        from mmrewrite.runtime.tasks.base import TASKS
        from mmrewrite.runtime.tasks.loading import load_task, read_task

        @functools.cache
        def model() -> SourcedModel:
            return options.model_from(args, terminal, options.config_from(args, terminal))

        # As with --task, the notes on what the network alone lacks are left out.
        args.task = read_task(deployment_in(args.folder.expanduser())).name
        if has_model and args.task not in TASKS:
            model()  # its file may be what adds the task; otherwise bad data is told first
        task = load_task(args.folder, threads=args.threads, trust_code=args.trust_code)
        root = args.data_root and args.data_root.expanduser()
        data = DataSpec(args.data.expanduser(), root, args.columns, args.reduce_zero_label)
        dataset = open_data(task, data, has_model)
        terminal.notes(dataset.notes)
        reference = find_task(model(), task.name) if has_model else None
        found = evaluate(task, dataset, reference, dict(args.task_options))
    terminal.notes(found.notes)
    if args.json:
        terminal.json({"ok": True, **dataclasses.asdict(found)})
        return
    _show_scores(found, terminal)
    if found.agreement:
        _show_agreement(found.agreement, terminal)
    _show_skipped(found, terminal)


def _show_scores(found: Evaluation, terminal: Terminal) -> None:
    total = found.scored + len(found.skipped)
    count = f"{found.scored} of {total}" if found.skipped else total
    terminal.print(f"{found.task} on {count} sample{'s' * (total > 1)}", "bold")
    rows = []
    for name, score in found.scores.get("deployment", {}).items():
        rows.append({"metric": name, "deployment": f"{score:.4f}"})
        if (theirs := found.scores.get("pytorch", {}).get(name)) is not None:
            rows[-1] |= {"PyTorch": f"{theirs:.4f}", "change": f"{score - theirs:+z.4f}"}
    if rows:
        terminal.print()
        terminal.table(rows)


def _show_agreement(agreement: Agreement, terminal: Terminal) -> None:
    terminal.print(f"\nAgreement with PyTorch ({agreement.measure}): {agreement.value:.4f}")
    if agreement.most_different:
        terminal.print("They differ most on:")
    for each in agreement.most_different:
        terminal.print(f"  {one_line(each.input)}, by {each.difference:.2g}")
        pairs = enumerate(itertools.zip_longest(each.pytorch, each.deployment))
        start = next((n for n, (theirs, ours) in pairs if theirs != ours), None)
        if start is None:
            continue
        for side, lines in (("PyTorch:", each.pytorch), ("deployment:", each.deployment)):
            end = start + _LINES_SHOWN
            shown = "; ".join(["..."][:start] + [*lines[start:end]] + ["..."] * (len(lines) > end))
            terminal.print(f"    {side:12}{one_line(shown)}", "dim")


def _show_skipped(found: Evaluation, terminal: Terminal) -> None:
    if count := len(found.skipped):
        terminal.print(f"\n{count} sample{'s' * (count > 1)} could not be scored:", "yellow")
    for each in found.skipped[:_SKIPPED_SHOWN]:
        name = "" if each.reason.startswith(each.input) else f"{each.input}: "
        terminal.print(f"  {one_line(name + each.reason, None)}")
    if count > _SKIPPED_SHOWN:
        terminal.print(f"  and {count - _SKIPPED_SHOWN} more, which --json lists")
