"""Export random control-flow programs unchecked, and compare the files with eager PyTorch.

    python benchmarks/fuzz/control_flow.py --seed 0 --count 100 [--backend openvino] [--show]

A program is `ok`, `refused` (an honest miss), `WRONG` or a `crash`. Either of the last two fails
the run. Program number N is made again by `--seed N --count 1`.
"""

import argparse
import multiprocessing
import re
import runpy
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import torch
from control_flow_programs import inputs, program

import mmrewrite
from mmrewrite.errors import ExportError

BACKENDS = ("onnxruntime", "openvino")
AXES = [{0: "m"}, {0: "n"}]
SECONDS = 120


def judge(source, examples, backend, folder):
    """Return a verdict on the `function` in `source`, and the reason for it."""
    path = folder / "program.py"
    path.write_text(source)
    function = runpy.run_path(str(path), run_name="program")["function"]
    expected = [function(*example) for example in examples]
    try:
        result = mmrewrite.export(
            function,
            examples[0],
            backend=backend,
            work_dir=folder / "out",
            dynamic_axes=AXES,
            check=False,
        )
    except ExportError as error:
        return "refused", str(error)
    if kept := re.search(r"It follows the example[^']*", str(result.report.sections)):
        return "refused", kept[0]  # the file is for the example's sizes, which the check enforces
    run = mmrewrite.load(folder / "out")
    for number, (example, wanted) in enumerate(zip(examples, expected, strict=True)):
        try:
            torch.testing.assert_close(run(*example), wanted, rtol=1e-4, atol=1e-4)
        except AssertionError as error:
            return "WRONG", f"input {number}: {error}"
    return "ok", ""


def judge_apart(*case):
    """Judge in a child process, which a runtime may kill or hang."""

    def child():
        try:
            sender.send(judge(*case, Path(folder)))
        except Exception as error:
            sender.send(("crash", "".join(traceback.format_exception_only(error))))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = context.Process(target=child)
        process.start()
        sender.close()
        try:
            return receiver.recv() if receiver.poll(SECONDS) else ("crash", "out of time")
        except EOFError:
            return "crash", "the process died"
        finally:
            process.kill()
            process.join()


def warm_up():
    """Pay for the exporter's imports once, and not in each child."""
    with tempfile.TemporaryDirectory() as folder:
        mmrewrite.export(torch.nn.ReLU(), (torch.ones(2),), work_dir=folder, check=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0, help="the number of the first program")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--size", type=int, default=8, help="statements in a program")
    parser.add_argument("--backend", choices=BACKENDS, action="append", help="default: both")
    parser.add_argument("--show", action="store_true", help="print each program that isn't ok")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warm_up()
    counts = {backend: Counter() for backend in options.backend or BACKENDS}
    for seed in range(options.seed, options.seed + options.count):
        source, verdicts = program(seed, options.size), set()
        for backend, count in counts.items():
            verdict, reason = judge_apart(source, inputs(seed), backend)
            print(f"{seed} {backend} {verdict} {' '.join(reason.split()):.400}", flush=True)
            count[verdict] += 1
            verdicts.add(verdict)
        if options.show and verdicts != {"ok"}:
            print(source)
    for backend, count in counts.items():
        print(backend, dict(count))
    return any(count["WRONG"] or count["crash"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
