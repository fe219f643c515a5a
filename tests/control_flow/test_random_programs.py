"""Programs from the generator in benchmarks/fuzz, and what its long runs have found."""

import importlib.util
import textwrap
from pathlib import Path

import pytest

FOUND = {
    "lists under nested branches": """
        rows, ns = [x[0]], [2]
        if k[0] > 0:
            if k[-1] > 2:
                rows.append(x[-1])
                ns.append(k[0].item())
            else:
                rows = [x[0] * 2] + rows
        elif x.sum() > 0.1:
            ns.append(0.5)
        return torch.stack(rows), torch.tensor(ns, dtype=torch.float32)
    """,
    "swapped numbers": """
        n, j = 123456789, 0
        for row in x:
            n, j = j, n
        return torch.tensor([n, j])
    """,
    "a branch reads an output": """
        a, b, t = x[0], x[-1] * 2, 0.5
        if k[0] > 2:
            a, t = a + b, 1.25
        return a * t, b
    """,
}


@pytest.fixture
def fuzz(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "fuzz")
    return importlib.import_module("control_flow")


@pytest.fixture(params=["onnxruntime", "openvino"])
def backend(request):
    if importlib.util.find_spec(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    return request.param


def module_of(body):
    return f"import torch\ndef function(x, k):{textwrap.indent(textwrap.dedent(body), '    ')}"


@pytest.mark.parametrize("seed", [2, 8, 40])
def test_random_program(fuzz, seed, backend, tmp_path):
    assert fuzz.judge(fuzz.program(seed), fuzz.inputs(seed), backend, tmp_path) == ("ok", "")


@pytest.mark.parametrize("name", FOUND)
def test_program_that_once_failed(fuzz, name, backend, tmp_path):
    assert fuzz.judge(module_of(FOUND[name]), fuzz.inputs(0), backend, tmp_path) == ("ok", "")
