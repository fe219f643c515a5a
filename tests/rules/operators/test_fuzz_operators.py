"""A short, seeded run of benchmarks/fuzz/operators.py."""

import importlib.util
import runpy
from pathlib import Path

import pytest

FUZZERS = Path(__file__).parents[3] / "benchmarks" / "fuzz"


@pytest.mark.parametrize("count", [48, pytest.param(480, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("backend", "seed"), [("onnxruntime", 1), ("openvino", 2)])
def test_random_calls_agree_with_eager(monkeypatch, backend, seed, count):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    monkeypatch.syspath_prepend(FUZZERS)
    fuzz = runpy.run_path(str(FUZZERS / "operators.py"))["fuzz"]
    assert [str(finding) for finding in fuzz(backend, seed, count)] == []
