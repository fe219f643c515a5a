"""With `stateful=True`, a runner's calls are the model's consecutive calls."""

import copy
import functools
import importlib.util
import itertools
import json
import random

import numpy as np
import onnx
import pytest
import torch
from streaming_models import (
    Attention,
    Branches,
    Buffers,
    Containers,
    FirstCall,
    Frames,
    Helper,
    Latches,
    Layers,
    Masked,
    Numbers,
    Peak,
    Previous,
    Recurrent,
    Restarts,
    Ring,
    Table,
    Window,
)
from torch import nn
from torch.utils._pytree import tree_map

import mmrewrite
from mmrewrite import Axis, ConfigError, ExportError, MismatchError
from mmrewrite.capture.state.indexing import StateMode
from mmrewrite.capture.state.selecting import every_path
from mmrewrite.cli.main import main
from mmrewrite.torch_compat.export_program import export_program, runnable

TIME, BOTH = {1: Axis("time", max=64)}, {0: Axis("batch", max=16), 1: Axis("time", max=64)}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def export(model, folder, axes=TIME, **options):
    example = torch.rand(2 if 0 in axes else 1, 5, 4)
    options = {"dynamic_axes": [axes], "stateful": True, **options}
    return mmrewrite.export(model, (example,), work_dir=folder, **options)


@torch.no_grad()
def assert_follows(folder, model, batch=1, calls=10, tolerance=1e-4):
    runner, chooser = mmrewrite.load(folder, trust_code=True), random.Random(0)
    for _ in range(calls):
        x = torch.randn(batch, chooser.randint(1, 9), 4) - 1
        expected = tree_map(torch.as_tensor, model(x))
        torch.testing.assert_close(runner(x), expected, atol=tolerance, rtol=tolerance)


def state_of(result):
    return set(result.report.parts[0].signature.state)


@pytest.mark.parametrize(
    "make, axes, state",
    [
        (Buffers, TIME, "tail total"),
        (Masked, BOTH, "cache length"),
        slow(Table, TIME, "cache offset"),
        (Peak, BOTH, "peak phase"),
        (FirstCall, TIME, "mean first"),
        (Numbers, TIME, "step gain level sum"),
        (Window, TIME, "frames.0 frames.1 frames.2 phase"),
        (Frames, TIME, "rest"),
        slow(Restarts, BOTH, "h"),
        (Ring, TIME, "ring offset average"),
        slow(Branches, TIME, "calls best total started"),
        slow(Previous, BOTH, "chunk phase"),
        slow(Recurrent, BOTH, "h pair.0 pair.1"),
        slow(Attention, BOTH, "keys values position"),
    ],
)
def test_each_kind_of_state(tmp_path, make, axes, state):
    torch.manual_seed(0)
    model = make()
    before = copy.deepcopy(model)
    result = export(model, tmp_path, axes)
    assert result.report.status == "passed" and state_of(result) == set(state.split())
    assert repr(vars(model)) == repr(vars(before))
    assert_follows(tmp_path, model, 3 if 0 in axes else 1)


@pytest.mark.parametrize(
    "backend, make",
    [
        slow("openvino", Peak),
        slow("openvino", Layers),
        slow("tensorrt", Peak),
        slow("aotinductor", Recurrent),
        *(
            slow(backend, make)
            for backend in ("executorch", "aotinductor")
            for make in (functools.partial(Attention, 6), Window, Numbers, Restarts, Ring, Branches)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Part of the check could not run. engine")
def test_other_backends(tmp_path, backend, make):
    if backend in ("openvino", "executorch") and importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    export(model := make(), tmp_path, BOTH, backend=backend)
    assert_follows(tmp_path, model, 3)


def test_a_backend_without_if_runs_every_phase(tmp_path):
    disabled = {"rewrite_config": {"disable": ["control_flow_on_data"]}}
    result = export(model := Previous(), tmp_path, cfg=disabled, check=False)
    assert "If" not in result.report.parts[0].operators
    assert_follows(tmp_path, model)


def test_containers_and_a_state_that_is_not_the_first(tmp_path):
    model = Containers()
    model(torch.randn(1, 3, 4))
    result = export(model, tmp_path, check=False)
    assert {"line.0", "table.last", "helper.seen", "fixed.0", "slots.total"} < state_of(result)
    assert_follows(tmp_path, model)


def test_the_file_can_be_run_by_hand(tmp_path):
    import onnxruntime

    result = export(model := Layers(), tmp_path, check=False)
    graph = onnx.load(tmp_path / "end2end.onnx").graph
    names = [item.name for item in graph.input[1:]]
    assert names[0] == "state.layers.0.keys" and "state.layers.1.pair.1" in names
    assert [item.name for item in graph.output] == ["y", "position", *(f"next_{n}" for n in names)]
    assert (
        Axis("state_layers_0_keys_axis_1", 0, 5) in result.report.parts[0].signature.axes.values()
    )
    assert "state.layers.1.h" in (tmp_path / "report.html").read_text()
    session = onnxruntime.InferenceSession(tmp_path / "end2end.onnx")
    state = dict(np.load(tmp_path / "end2end.state.npz"))
    for length in (2, 7, 1):
        x = torch.randn(1, length, 4)
        y, _, *following = session.run(None, {"x": x.numpy(), **state})
        state = dict(zip(names, following, strict=True))
        np.testing.assert_allclose(y, model(x)["y"].detach(), atol=1e-5)


def test_state_that_only_a_rare_branch_changes(tmp_path):
    result = export(model := Latches(), tmp_path)
    assert state_of(result) == {"step", "gain", "alarm", "count"}
    assert all(branch.reached for branch in result.report.check.branches)
    runner = mmrewrite.load(tmp_path)
    for step in range(410):
        x = torch.full((1, 2, 4), 1e7 if step == 405 else 1.0)
        torch.testing.assert_close(runner(x), model(x))


def through_a_lambda():
    model = Buffers()
    return (lambda x: model(x) * 2), {"tail", "total"}


def through_a_method():
    return Numbers().forward, {"step", "gain", "level", "sum"}


def through_an_object():
    return Helper().update, {"seen"}


def through_a_closure():
    count, memory = 0, {}

    def step(x):
        nonlocal count
        count += 1
        memory["sum"] = memory.get("sum", 0) + x.mean()
        return x + memory["sum"] / count

    return step, {"count", "sum"}


def through_a_class():
    class Counts(nn.Module):
        calls = 0

        def forward(self, x):
            Counts.calls += 1
            return x * Counts.calls

    return Counts(), {"Counts.calls"}


@pytest.mark.parametrize(
    "make",
    [through_a_lambda, through_a_method, through_an_object, through_a_closure, through_a_class],
)
def test_state_is_found_however_it_is_reached(tmp_path, make):
    function, names = make()
    assert state_of(export(function, tmp_path, {}, check=False)) == names
    runner = mmrewrite.load(tmp_path)
    for x in torch.randn(4, 1, 5, 4):
        torch.testing.assert_close(runner(x), function(x))


def test_a_model_without_state_gets_the_usual_file(tmp_path):
    result = export(model := nn.Linear(4, 4), tmp_path)
    assert result.report.status == "passed" and not state_of(result)
    assert not list(tmp_path.glob("*.npz"))
    assert_follows(tmp_path, model)


class Grows(nn.Module):
    def __init__(self):
        super().__init__()
        self.chunks = {}

    def forward(self, x):
        self.chunks[len(self.chunks)] = x.mean()
        return x + sum(self.chunks.values())


class Waits(Peak):
    def forward(self, x):
        previous, self.peak = self.peak, x.max()
        return x if previous is None else (x, previous)


class InNumPy(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = np.zeros(1)

    def forward(self, x):
        self.count[0] += 1
        return x * float(self.count[0])


class SharesMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole = torch.zeros(8)
        self.half = self.whole[:4]

    def forward(self, x):
        self.whole += x.mean()
        return x + self.half


@pytest.mark.parametrize(
    "make, words",
    [
        (Grows, r"chunks.* structures(?s:.*)self\.chunks\[len"),
        (InNumPy, r"neither a tensor nor a number(?s:.*)self\.count\[0\] \+= 1"),
        (Waits, r"structure of the model's result(?s:.*)previous, self\.peak ="),
        (SharesMemory, r"of call 1 differs(?s:.*)self\.whole \+="),
    ],
)
def test_what_no_file_can_follow_is_refused_with_its_line(tmp_path, make, words):
    with pytest.raises(ExportError, match=words):
        export(make(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_traced_file_takes_phases_and_refuses_numbers(tmp_path, old_opsets_are_traced):
    old = {"onnx_config": {"opset_version": 17}}
    export(model := Peak(), tmp_path, cfg=old, check=False)
    assert_follows(tmp_path, model)
    with pytest.raises(ExportError, match=r"Python number in offset(?s:.*)self\.offset = end"):
        export(Table(), tmp_path, backend="torchscript")


def test_offsets_as_positions_give_what_slices_do():
    class Indexes(nn.Module):
        def forward(self, *tensors):
            x, n = tensors[0].clone(), tensors[1].item()
            with StateMode(gathers=True):
                x[None, ..., n : n + 2] = x[:, -3:].sum(1, keepdim=True)
                x[n] += 1
                return x[..., n], x[1:, n + 1 : n + 3], x[:, -3:], x[:, -9:]

    program = export_program(Indexes(), (torch.rand(3, 5), torch.tensor(1)), [[1], []], False)
    assert "index_select" in str(program.graph)
    for width, offset in ((5, 0), (7, 2), (12, 1)):
        args = torch.rand(3, width), torch.tensor(offset)
        torch.testing.assert_close(runnable(program)(*args), Indexes()(*args))


def test_a_program_takes_every_path_and_selects():
    class Paths(nn.Module):
        def forward(self, *tensors):
            def step():
                x, n = tensors[0], tensors[1].item()
                if n % 2 == 0:
                    x = x[:1] * 3 if x.sum() > 0 else x + 1
                return [x - n if n % 2 == 0 or n > 4 else x]

            return every_path(step)[0] if torch.compiler.is_exporting() else step()[0]

    program = runnable(export_program(Paths(), (torch.rand(3), torch.tensor(1)), [[], []], False))
    for sign, number in itertools.product((-1, 1), range(7)):
        args = sign * torch.rand(3), torch.tensor(number)
        torch.testing.assert_close(program(*args), Paths()(*args))


def test_a_rule_that_is_wrong_only_late_in_a_stream_is_blamed(tmp_path, no_rules):
    @mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.remainder")
    def never_wraps(rewriter, count, period):
        return count

    class Wraps(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.tensor(0))

        def forward(self, x):
            self.count = torch.remainder(self.count + 1, 150)
            return x * self.count

    with pytest.raises(MismatchError, match="call 150 of a long stream") as caught:
        export(Wraps(), tmp_path, {})
    assert caught.value.culprits == ["never_wraps"]
    with pytest.raises(MismatchError, match="the input that failed"):
        mmrewrite.check(Wraps(), caught.value.evidence)


def test_errors_that_only_add_up_are_found(tmp_path, no_rules):
    @mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.neg")
    def leaks(rewriter, x):
        return x * -0.9999

    class Turns(nn.Module):
        sign = torch.ones(4)

        def forward(self, x):
            self.sign = torch.neg(self.sign)
            return self.sign + 0 * x

    with pytest.raises(MismatchError, match=r"small errors add up(?s:.*)torch\.neg"):
        export(Turns(), tmp_path, {})


def test_the_commands_and_half_precision(tmp_path, capsys):
    (tmp_path / "model.py").write_text(
        "import torch, streaming_models\n"
        "def make():\n    torch.manual_seed(0)\n    return streaming_models.Buffers()\n"
    )
    given, out = ["--model", f"{tmp_path}/model.py:make"], str(tmp_path / "out")
    deploy = ["deploy", "onnxruntime", *given, "--input", "1x5x4", "--work-dir", out]
    assert main([*deploy, "--stateful", "--cfg-options", "backend_config.precision=fp16"]) == 0
    assert main(["check", out, *given]) == 0
    capsys.readouterr()
    assert main(["bench", out, *given, "--runs", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1]["error"] < 1e-2


def test_a_later_check_needs_the_model_as_it_was_exported(tmp_path):
    model = FirstCall()
    export(model, tmp_path, {}, check=False, stateful=None, cfg={"onnx_config": {"stateful": True}})
    with pytest.raises(ConfigError, match="work directory"):
        mmrewrite.check(model, tmp_path / "end2end.onnx", (torch.rand(1, 5, 4),))
    model.mean += 1
    with pytest.raises(MismatchError, match="another value of mean"):
        mmrewrite.check(model, tmp_path)


@pytest.mark.parametrize(
    "options, words",
    [
        ({"stateful": "often"}, "stateful must be"),
        ({"dynamic_axes": {"state.res": {1: "n"}}}, r"Did you mean 'state\.rest'"),
        ({"dynamic_axes": {"state.rest": {2: "n"}}}, "its size is 4"),
        ({"dynamic_axes": {"state.rest": {1: Axis("n", min=1)}}}, "as small as 0"),
        ({"cfg": {"partition_config": {"apply_marks": True}}}, "cut model"),
    ],
)
def test_wrong_options(tmp_path, options, words):
    with pytest.raises(ConfigError, match=words):
        export(Frames(), tmp_path, {}, **options)
