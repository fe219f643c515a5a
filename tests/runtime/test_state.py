"""A runner carries a model's state from call to call."""

import importlib.util
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mmrewrite
from mmrewrite import Axis, ExportError, runtime
from mmrewrite.runtime.loader import Buffer


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.seen, self.last = torch.ones(1), torch.zeros(0), None

    def forward(self, x):
        result = self.total + x + (0 if self.last is None else self.last)
        self.total, self.seen, self.last = self.total + x, torch.cat([self.seen, x[:1]]), x
        return result


@pytest.fixture(scope="module", params=["onnxruntime", "openvino", "torchscript"])
def folder(request, tmp_path_factory):
    if request.param == "openvino" and importlib.util.find_spec("openvino") is None:
        pytest.skip("openvino is not installed")
    folder = tmp_path_factory.mktemp(request.param)
    axes = {"x": {0: "batch"}, "state.seen": {0: Axis("steps", max=100)}}
    options = {"backend": request.param, "dynamic_axes": axes, "check": False}
    mmrewrite.export(Sums(), (torch.rand(2),), work_dir=folder, stateful=True, **options)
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
    stays = all(isinstance(each, Buffer) for each in runner._state)
    assert stays == (runner.backend != "torchscript")


def test_a_streams_first_call_sets_its_batch(folder):
    runner = runtime.load(folder, trust_code=True)
    assert runner(np.ones(3, "f")).tolist() == [2, 2, 2]
    with pytest.raises(ExportError, match=r"batch=4, and the stream began with 3.*reset\(\)"):
        runner(np.ones(4, "f"))
    assert runner(np.ones(3, "f")).tolist() == [4, 4, 4]
    assert runner.new_stream()(np.ones(1, "f")).tolist() == [2]


def test_a_refused_call_changes_nothing_and_the_states_own_range_holds(folder):
    runner, x = mmrewrite.load(folder, trust_code=True), torch.ones(2)
    with pytest.raises(ExportError, match="shape"):
        runner(torch.ones(2, 3))
    with ThreadPoolExecutor(4) as pool:
        totals = sorted(int(y[0]) for y in pool.map(runner, [x] * 101))
    assert totals == [2, *range(4, 104)]
    with pytest.raises(ExportError, match=r"state\.seen has reached the size 101"):
        runner(x)


def test_a_counter_is_stopped_before_a_32_bit_backend_wraps_it(deploy):
    pytest.importorskip("openvino")
    samples = 0

    def count(x):
        nonlocal samples
        samples += 2**28
        return x + samples // 2**28

    folder = deploy(count, torch.rand(1), backend="openvino", stateful=True, check=False).work_dir
    runner, x = runtime.load(folder), np.zeros(1, "f")
    assert [runner(x).item() for _ in range(4)] == [1, 2, 3, 4]
    with pytest.raises(ExportError, match=r"state\.samples has reached .* 32 bits"):
        runner(x)


def test_a_missing_or_damaged_initial_state_is_named(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "copy") / "end2end.state.npz"
    path.write_bytes(path.read_bytes()[:40])
    with pytest.warns(match="has changed"), pytest.raises(ExportError, match=r"state\.npz"):
        runtime.load(path.parent, trust_code=True)
    path.unlink()
    with pytest.raises(ExportError, match=r"state\.npz is missing"):
        runtime.load(path.parent, trust_code=True)
