"""A session holds the state that a manifest declares, between calls."""

import dataclasses
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mmrewrite
from mmrewrite import Axis, ExportError, runtime
from mmrewrite.runtime.manifest import read_manifest, write_manifest


def step(x, total, seen, last):
    return total + x + last, total + x, torch.cat([seen, x[:1]]), x


@pytest.fixture(scope="module", params=["onnxruntime", "openvino", "torchscript"])
def folder(request, tmp_path_factory):
    """`step`, with its last three arguments and results declared to be state."""
    if request.param == "openvino" and importlib.util.find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    folder = tmp_path_factory.mktemp("state")
    args, axes = tuple(torch.rand(n) for n in (2, 2, 3, 2)), {"seen": {0: Axis("steps", 0, 100)}}
    mmrewrite.export(
        step, args, work_dir=folder, backend=request.param, dynamic_axes=axes, check=False
    )
    initial = {"total": np.ones(2, "f"), "seen": np.zeros(0, "f"), "last": np.zeros(2, "f")}
    np.savez(folder / "state.npz", **initial)
    manifest = read_manifest(folder)
    signature = dataclasses.replace(
        manifest.part().signature,
        arguments={"x": {"tensor": 0}},
        result={"tensor": 0},
        state=tuple(initial),
    )
    part = dataclasses.replace(manifest.part(), signature=signature, initial_state="state.npz")
    write_manifest(folder, dataclasses.replace(manifest, parts=[part]))
    return folder


def test_streams_are_apart_and_can_be_reset(folder):
    runner, x = runtime.load(folder, trust_code=True), np.array([1, 2], "f")
    first = runner(x)
    other = runner.new_stream()
    x[:] = 10  # the state must not be a view of an earlier input
    assert runner(x).tolist() == [13, 15]
    assert other(x).tolist() == [11, 11]
    assert runner(x).tolist() == [32, 33]
    runner.reset()
    assert runner(x).tolist() == [11, 11] and other(x).tolist() == [31, 31]
    assert first.tolist() == [2, 3]


def test_a_refused_call_changes_nothing_and_the_states_own_range_holds(folder):
    runner, x = mmrewrite.load(folder, trust_code=True), torch.ones(2)
    with pytest.raises(ExportError, match="shape"):
        runner(torch.ones(3))
    with ThreadPoolExecutor(4) as pool:
        totals = sorted(int(y[0]) for y in pool.map(runner, [x] * 101))
    assert totals == [2, *range(4, 104)]
    with pytest.raises(ExportError, match="steps=101"):
        runner(x)
