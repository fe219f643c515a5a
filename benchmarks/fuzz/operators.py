"""Export random operator calls, and compare the files with eager PyTorch at edge values.

    python benchmarks/fuzz/operators.py --backend openvino --seed 1 --count 1000

Many calls share one model, each with inputs of its own. Half of the models have a dynamic number
of rows. The exit status is 1 if a file is wrong or fails; a refusal at export is only listed.
"""

import argparse
import itertools
import random
import re
import sys
import tempfile
import warnings
from typing import NamedTuple

import torch
from operator_calls import Call, random_calls, random_inputs

import mmrewrite
from mmrewrite.backends.base import get_backend

CALLS_IN_A_MODEL = 24
STATIC_ROWS = [5] * 24
DYNAMIC_ROWS = [5, 2, 3, 7, 10, 33] * 4
# Calls that are left out, for the differences that the manual describes.
KNOWN = {"onnxruntime": r"F\.[sc]?elu", "openvino": r"F\.[sc]?elu|float64|sample\(.*'nearest'"}


class Case(NamedTuple):
    """A call, with inputs and PyTorch's results for each run of the model."""

    call: Call
    inputs: list
    expected: list


class Finding(NamedTuple):
    kind: str  # "wrong", "failed" or "refused"
    call: Call
    detail: str

    def __str__(self):
        return f"{self.kind}: {self.call}\n    {self.detail}"


class Model(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, *tensors):
        rest = iter(tensors)
        return [call(*itertools.islice(rest, len(call.inputs))) for call in self.calls]


def overflows(call, inputs, results, bits):
    """Whether a result leaves its dtype's range or the backend's, going by one in float64."""
    try:
        wide = call(*(x.double() if x.dtype is call.dtype else x for x in inputs))
    except (RuntimeError, IndexError, TypeError):
        wide = results
    bits = min(bits, 54) if ".prod(" in str(call) else bits  # the runtime multiplies in float64
    for result, exact in zip(results, wide, strict=True):
        if "gcd" in str(call) and (result < 0).any():  # PyTorch's `abs` of the least integer
            return True
        if result.is_floating_point():
            if (exact.isfinite() & ~result.float().isfinite()).any():
                return True
        elif result.itemsize >= 4:
            limit = 2.0 ** (min(bits, 8 * result.itemsize) - 1)
            if (exact.double().abs() >= limit).any() or (result.double().abs() >= limit).any():
                return True
    return False


def make_case(rng, call, row_counts, bits):
    """Draw inputs until PyTorch accepts them. Returns None if it accepts none."""
    case = Case(call, [], [])
    for rows in row_counts:
        for _ in range(30):
            inputs = random_inputs(rng, call, rows, bits)
            try:
                results = call(*inputs)
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
            if not overflows(call, inputs, results, bits):
                case.inputs.append(inputs)
                case.expected.append(results)
                break
        else:
            return None
    return case


def largest(tensor):
    finite = tensor[tensor.isfinite()].double().abs()
    return finite.max().item() if finite.numel() else 0


def difference(inputs, expected, actual):
    """Describe the first difference. Floats may differ by what rounding the largest value gives."""
    for want, got in zip(expected, actual, strict=True):
        if want.shape != got.shape:
            return f"shape {list(got.shape)} for {list(want.shape)}"
        same = got == want
        if want.is_floating_point():
            scale = max((largest(x) for x in inputs if x.is_floating_point()), default=0)
            noise = 1e-5 * largest(want) + 2e-6 * scale + 1e-30
            same = torch.isclose(got, want, rtol=1e-4, atol=noise, equal_nan=True)
        if not same.all():
            place = tuple((~same).nonzero()[0].tolist())
            shown = [(x[place] if x.shape == want.shape else x).tolist() for x in inputs]
            return f"{got[place].item()} for {want[place].item()} at {place}, from {shown!s:.160}"
    return None


def compare(cases, backend, dynamic):
    """Yield findings. A model that can't be exported or run is halved until the call is found."""
    calls = [case.call for case in cases]
    runs = [[x for case in cases for x in case.inputs[run]] for run in range(len(cases[0].inputs))]
    names = [name for call in calls for name in call.inputs]
    axes = [{0: "rows"} if dynamic and name not in "ij" else None for name in names]
    kind = "refused"
    try:
        with tempfile.TemporaryDirectory() as folder:
            options = {"backend": backend, "dynamic_axes": axes, "check": False}
            mmrewrite.export(Model(calls).eval(), tuple(runs[0]), work_dir=folder, **options)
            kind = "failed"
            runner = mmrewrite.load(folder, threads=1)
            results = [runner(*inputs) for inputs in runs]
    except mmrewrite.ExportError as error:
        if len(cases) == 1:
            yield Finding(kind, calls[0], f"{' '.join(str(error).split()):.400}")
        else:
            yield from compare(cases[: len(cases) // 2], backend, dynamic)
            yield from compare(cases[len(cases) // 2 :], backend, dynamic)
        return
    for case, actual in zip(cases, zip(*results, strict=True), strict=True):
        if found := next(filter(None, map(difference, case.inputs, case.expected, actual)), None):
            yield Finding("wrong", case.call, f"{'dynamic' if dynamic else 'static'}: {found}")


def fuzz(backend, seed, count, pattern=""):
    """Yield the findings of `count` random calls, less those that PyTorch itself refuses."""
    rng, bits = random.Random(seed), get_backend(backend).integer_bits
    known = re.compile(KNOWN.get(backend, "^$"))
    wanted = (call for call in random_calls(rng, pattern) if not known.search(str(call)))
    calls = list(itertools.islice(wanted, count))
    for number, start in enumerate(range(0, len(calls), CALLS_IN_A_MODEL), seed):
        rows = DYNAMIC_ROWS if number % 2 else STATIC_ROWS
        made = (make_case(rng, call, rows, bits) for call in calls[start:][:CALLS_IN_A_MODEL])
        if cases := list(filter(None, made)):
            yield from compare(cases, backend, dynamic=rows is DYNAMIC_ROWS)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--backend", default="onnxruntime")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000, help="how many calls")
    parser.add_argument("--only", default="", help="a regular expression that picks templates")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    kinds = []
    for finding in fuzz(arguments.backend, arguments.seed, arguments.count, arguments.only):
        print(finding, flush=True)
        kinds.append(finding.kind)
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in ("wrong", "failed", "refused"))
    print(f"{arguments.count} calls: {counts}")
    return int(bool(set(kinds) - {"refused"}))


if __name__ == "__main__":
    sys.exit(main())
