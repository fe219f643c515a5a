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
    "bools that are counted, and a list that is extended": """
        f, rows = False, [x[0]]
        if k[0] > 2:
            f = True
            rows.extend(x.unbind())
        elif all(row.sum() < 0.1 for row in x):
            f = True
        return x * (f + any(row.sum() > 0.1 for row in x)), torch.stack(rows)
    """,
    "writes after a branch in a loop": """
        a = x[0] * 1
        for row in torch.cat([x, a[None]])[-6:]:
            if a[1] > 0.1:
                a = a * 0.5
            a += row
        return a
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
LOST_WRITES = {
    "through two branches": """
        a = b = x[0] * 1
        if k[0] > 2:
            b = b * 2
        if k[-1] > 2:
            b = b * 3
        b += 1
        return a, b
    """,
    "from the step before": """
        a, b, total = x[0] * 1, x[0] * 2, 0
        for _ in range(k[0].item()):
            a += 1
            total, b = total + b, a
        return total
    """,
    "to an item of a list": """
        a, rows = x[0] * 1, [x[0]]
        for _ in range(k[0].item()):
            a += 1
            rows.append(a)
        return torch.stack(rows)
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


@pytest.mark.parametrize("seed", [100, 139])
def test_random_program(fuzz, seed, backend, tmp_path):
    assert fuzz.judge(fuzz.program(seed), fuzz.inputs(seed), backend, tmp_path) == ("ok", "")


@pytest.mark.parametrize("name", FOUND)
def test_program_that_once_failed(fuzz, name, tmp_path):
    backend = "openvino" if importlib.util.find_spec("openvino") else "onnxruntime"
    assert fuzz.judge(module_of(FOUND[name]), fuzz.inputs(0), backend, tmp_path) == ("ok", "")


@pytest.mark.parametrize("name", LOST_WRITES)
def test_write_to_a_shared_tensor_is_refused(fuzz, name, tmp_path):
    source = module_of(LOST_WRITES[name])
    verdict, reason = fuzz.judge(source, fuzz.inputs(0), "onnxruntime", tmp_path)
    assert verdict == "refused"
    assert "on only some paths" in reason
