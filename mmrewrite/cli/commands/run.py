"""Print a deployment's answer for files, folders or texts, or draw it.

DIR must have been deployed with --task. For a text task, an INPUT that names no file is the text
itself, and so is one that starts with "text:". A chat model takes it as the user's message, and its
answer is printed as it is written. If one of several inputs can't be answered, the others still
are, and the exit status is 1.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmrewrite.cli.pairs import add_task_options
from mmrewrite.cli.terminal import Terminal, one_line
from mmrewrite.errors import RewriteError, summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a work directory")
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="a file, a folder or a text")
    parser.add_argument(
        "--output",
        metavar="PICTURE",
        type=Path,
        help="draw the answer on the image; for several inputs, a folder for the pictures",
    )
    add_task_options(parser)
    parser.add_argument(
        "--trust-code", action="store_true", help="run code that comes with the deployment"
    )


def run(args: argparse.Namespace, terminal: Terminal) -> int:
    with terminal.working():
        from mmrewrite.evaluation import answering
        from mmrewrite.runtime import load_task

        task = load_task(args.folder, threads=args.threads, trust_code=args.trust_code)
        inputs, notes = answering.list_inputs(task, args.inputs)
        if args.output:
            inputs = answering.with_pictures(task, inputs, args.output.expanduser())
    terminal.notes(notes)
    is_one, failures = len(inputs) == 1 and not inputs[0].folder, []
    options = {**task.command_options, **dict(args.task_options)}
    if is_one and not args.json and hasattr(task, "stream"):
        terminal.stream(task.stream(inputs[0].source, **options))
        return 0

    def results() -> Iterator[tuple[answering.Input, Any]]:
        for each in inputs:
            try:
                with terminal.working():
                    result = answering.answer(task, each, options)
            except Exception as error:
                if is_one or (args.traceback and not isinstance(error, RewriteError)):
                    raise
                reason = str(error) if isinstance(error, RewriteError) else summarize(error)
                name = one_line(each.source)
                terminal.error(reason if str(each.source) in reason else f"{name}: {reason}")
                failures.append(each)
                result = {"error": reason}
            yield each, result

    if args.json:
        terminal.json_list(result for _, result in results())
    else:
        for each, result in results():
            if not failures or failures[-1] is not each:
                if not is_one:
                    terminal.print(one_line(each.source), "bold")
                for line in task.describe(result):
                    terminal.print(line if is_one else f"  {one_line(line, None)}")
    if args.output and len(failures) < len(inputs):
        terminal.notes([f"Drawn in {inputs[0].picture if is_one else args.output}"])
    if failures:
        terminal.error(f"{len(failures)} of {len(inputs)} inputs could not be answered.")
    return int(bool(failures))
