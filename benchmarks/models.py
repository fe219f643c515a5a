"""Our checked export beside stock's unchecked one: each one's verdict and time, model by model.

    python benchmarks/models.py [SUITE] [--only A,B] [--without-stock] [--write docs/models.md]

The verdict is conformance/judge.py's, from inputs of three sizes. Time is CPU time at one thread,
ours with the check's process. Results are added to --results, so a run can be taken up again.
"""

import argparse
import contextlib
import json
import logging
import math
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import torch

CONFORMANCE = Path(__file__).with_name("conformance")
sys.path.insert(0, str(CONFORMANCE))
import judge  # noqa: E402

SUITES = ("zoo", "sweep", "more_transformers")
PRELOADED = (
    "torch.onnx._internal.exporter._compat onnxscript.optimizer onnxruntime torchvision timm "
    "transformers.modeling_utils mmrewrite.deploy.export mmrewrite.builtin"
)


def measure(case, exporter, limit):
    """Return a verdict and seconds from a child process, which is stopped at `limit` seconds."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def stop(*_):
        sender.send(("stopped", limit, ""))
        os._exit(0)

    def child(folder):
        export, seconds = judge.EXPORTERS[exporter], []

        def timed(*arguments):
            start = sum(os.times()[:4])
            signal.signal(signal.SIGPROF, stop)
            signal.setitimer(signal.ITIMER_PROF, limit)
            try:
                export(*arguments)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
                seconds.append(sum(os.times()[:4]) - start)

        judge.EXPORTERS[exporter] = timed
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        verdict, detail, _ = judge.judge(case, exporter, "onnxruntime", False, Path(folder))
        sender.send((verdict, sum(seconds), detail))

    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=child, args=(folder,))
        process.start()
        sender.close()
        result = ("crash", 0.0, "")
        with contextlib.suppress(EOFError):
            result = receiver.recv()
        process.join()
    return result


def table(results):
    lines = ["| Model | mmrewrite | Time | Stock | Time | Ratio |", "|---|---|--:|---|--:|--:|"]
    ratios = []
    for name, sides in results.items():
        (ours, seconds, _), (stock, stock_seconds, _) = sides["mmrewrite"], sides["dynamo"]
        cells = [name.replace("_", " ", 1), ours, f"{seconds:.1f} s", stock, "", ""]
        if ours == "ok" and stock != "refused":
            ratios.append(stock_seconds / seconds)
            bound = "> " if stock == "stopped" else ""
            cells[4:] = f"{bound}{stock_seconds:.1f} s", f"{bound}{ratios[-1]:.1f}"
        lines.append(f"| {' | '.join(cells)} |")
    mean = math.exp(sum(map(math.log, ratios)) / max(len(ratios), 1))
    summary = f"Over the {len(ratios)} with a ratio, its geometric mean is {mean:.2f}."
    return "\n".join([*lines, "", f"{count(results)} {summary}"])


def count(results):
    right = sum(sides["mmrewrite"][0] == "ok" for sides in results.values())
    return f"mmrewrite is right on {right} of these {len(results)}."


def listing(results):
    """Without stock's results: the models by verdict and library."""
    groups = {}
    for name, sides in results.items():
        library, _, model = name.partition("_")
        groups.setdefault((sides["mmrewrite"][0], library), []).append(model)
    rows = [
        f"| {v} | {library} | {', '.join(groups[v, library])} |" for v, library in sorted(groups)
    ]
    return "\n".join(["| Verdict | Library | Models |", "|---|---|---|", *rows, "", count(results)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", nargs="?", choices=SUITES, default="zoo")
    parser.add_argument("--only", type=lambda text: text.split(","), help="measure these afresh")
    parser.add_argument("--recorded", action="store_true", help="measure nothing more")
    parser.add_argument("--without-stock", action="store_true")
    parser.add_argument("--patience", type=float, default=50, help="stop stock at N times our time")
    parser.add_argument("--results", type=Path, default=Path("out/models.json"))
    parser.add_argument("--write", type=Path, help="the page whose table to replace")
    options = parser.parse_args()

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for module in PRELOADED.split():
        __import__(module)
    cases = judge.load_cases(CONFORMANCE / f"{options.suite}.py")
    known = json.loads(options.results.read_text()) if options.results.exists() else {}
    wanted = {"mmrewrite"} if options.without_stock else {"mmrewrite", "dynamo"}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    missing = [name for name in cases if not wanted <= known.get(name, {}).keys()]
    for name in [] if options.recorded else options.only or missing:
        sides = known[name] = {"mmrewrite": measure(cases[name], "mmrewrite", 600)}
        if not options.without_stock:
            limit = options.patience * max(sides["mmrewrite"][1], 1)
            sides["dynamo"] = measure(cases[name], "dynamo", limit)
        print(
            name, *(f"{v} {seconds:.1f} s {why}" for v, seconds, why in sides.values()), flush=True
        )
        options.results.write_text(json.dumps(known, indent=1))
    results = {name: known[name] for name in cases if wanted <= known.get(name, {}).keys()}
    text = listing(results) if options.without_stock else table(results)
    if len(results) < len(cases):
        text += f" The suite's other {len(cases) - len(results)} were not measured."
    print(text)
    if options.write:
        between = rf"(?s)(?<=<!-- {options.suite} -->\n).*?(?=<!-- end -->)"
        page = re.sub(between, lambda _: f"{text}\n", options.write.read_text(), count=1)
        options.write.write_text(page)


if __name__ == "__main__":
    main()
