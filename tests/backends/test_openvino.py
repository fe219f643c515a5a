import importlib.util
from unittest import mock

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.runtime.sessions import openvino as sessions
from mmrewrite.testing import assert_fired

# Not importorskip, which would load its telemetry.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino")


def export(model, x, folder, **options):
    return mmrewrite.export(model, (x,), work_dir=folder, backend="openvino", **options)


@pytest.mark.parametrize("axes", [None, [{1: "length"}]])
def test_real_transforms(tmp_path, axes):
    def model(x):
        spectrum = torch.fft.rfft(x)
        return spectrum, torch.fft.irfft(spectrum * 2, x.shape[1])

    result = export(model, torch.randn(2, 12), tmp_path, dynamic_axes=axes)
    assert_fired(result, "plain_transforms")
    assert_fired(result, "two_sided_inverse_transform")
    x = torch.randn(2, 7 if axes else 12)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), atol=1e-4, rtol=1e-4)


def test_antialiasing_is_right_only_with_its_rule(tmp_path):
    def model(x):
        return nn.functional.interpolate(x, (3, 4), mode="bilinear", antialias=True)

    x = torch.randn(1, 2, 9, 11)
    assert_fired(export(model, torch.randn_like(x), tmp_path), "antialiasing_by_taps")
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), atol=1e-4, rtol=1e-4)
    with pytest.raises(mmrewrite.MismatchError):
        export(model, x, tmp_path, cfg={"rewrite_config": {"disable": ["antialiasing_by_taps"]}})


def test_a_branch_is_right_when_sizes_grow(tmp_path):
    embed, table, norm = nn.Conv1d(3, 32, 2, 2), torch.randn(1, 32, 4), nn.LayerNorm(32)
    mix = nn.Linear(32, 32)

    def model(x):
        tokens, positions = embed(x).mT, table
        tokens = torch.cat([tokens[:, :1], tokens], 1)
        if tokens.shape[1] != 4:
            positions = nn.functional.interpolate(table, tokens.shape[1], mode="linear")
        tokens = tokens + positions.mT
        return norm(tokens + mix(norm(tokens)))

    axes = [{0: "batch", 2: "length"}]
    result = export(model, torch.randn(2, 3, 16), tmp_path, dynamic_axes=axes, check=False)
    run = mmrewrite.load(tmp_path)
    for batch, length in (2, 16), (1, 6), (3, 41), (4, 500):
        x = torch.randn(batch, 3, length)
        torch.testing.assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)
    assert_fired(result, "copy_results_of_branches")


def test_a_loop_without_a_step_forgets_the_call_before(tmp_path):
    def model(x):
        totals = [x[0]]
        for step in range(1, x.shape[0]):
            totals.append(x[step] * step)
        return torch.stack(totals)

    result = export(model, torch.randn(4, 2), tmp_path, dynamic_axes=[{0: "n"}], check=False)
    run = mmrewrite.load(tmp_path)
    for x in (torch.randn(n, 2) for n in (1, 5, 1, 2)):
        torch.testing.assert_close(run(x), model(x))
    assert_fired(result, "skip_loops_without_a_step")


def test_new_values_do_not_take_names_from_a_loop(tmp_path):
    follower = torch.eye(6).roll(1, 1)

    def model(token):
        tokens = [token]
        while token.item() != 0 and len(tokens) < 5:
            token = follower[token].argmax(-1)
            tokens.append(token)
        return torch.cat(tokens)

    export(model, torch.tensor([3]), tmp_path, check=False)
    run = mmrewrite.load(tmp_path)
    for token in torch.arange(6).split(1):
        torch.testing.assert_close(run(token), model(token))


def test_an_empty_constant_stays_empty(tmp_path):
    def model(x):
        return x * 2 if x.max() > 0 else torch.zeros(0)

    result = export(model, torch.rand(1), tmp_path, check=False)
    run = mmrewrite.load(tmp_path)
    for x in (torch.tensor([value]) for value in (-1.0, 3.0, 0.0)):
        torch.testing.assert_close(run(x), model(x))
    assert_fired(result, "compute_empty_constants")


class Unknown(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def symbolic(g, x):
        return g.op("mine::Unknown", x)


def test_an_operator_that_it_lacks_is_named(tmp_path):
    def model(x):
        return Unknown.apply(x) * 2

    with pytest.raises(mmrewrite.ExportError, match=r"refused these .*\n  Unknown\n"):
        export(model, torch.randn(3), tmp_path)


def test_int8_stores_integer_weights(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    data = [(torch.randn(8, 64),) for _ in range(4)]
    cfg = {"backend_config": {"precision": "int8"}, "calib_config": {"data": data}}
    assert export(model, data[0][0], tmp_path, cfg=cfg).report.status == "passed"
    assert (tmp_path / "end2end.bin").stat().st_size < 2 * 64 * 64 * 2


@pytest.mark.parametrize(
    ("device", "half", "hint"),
    [("CPU", True, "f32"), ("GPU", False, "f32"), ("GPU", True, None), ("NPU", False, None)],
)
def test_float32_is_asked_only_of_devices_that_have_it(monkeypatch, device, half, hint):
    """A mock takes OpenVINO's place: this shows what is asked, not that a device runs."""
    core = (openvino := mock.MagicMock()).Core()
    core.available_devices = ["CPU", "GPU.0", "NPU"]
    monkeypatch.setattr(sessions, "import_openvino", lambda: openvino)
    sessions.compile_model([], device, half, None)
    assert core.compile_model.call_args.args[2].get("INFERENCE_PRECISION_HINT") == hint


@pytest.mark.parametrize("dtype", [torch.uint8, pytest.param(torch.int16, marks=pytest.mark.slow)])
def test_narrow_integers_wrap(tmp_path, dtype):
    def model(x):
        results = x - x.flip(0), x * x + 200, -x, (x.long() * 7).to(dtype), x.sum(0, dtype=dtype)
        return [each.float() for each in results]

    export(model, torch.arange(5, dtype=dtype), tmp_path, check=False)
    info = torch.iinfo(dtype)
    x = torch.tensor([info.min, info.max, 1, 200, info.max - 3], dtype=dtype)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), atol=0, rtol=0)


@pytest.mark.slow
def test_branches_may_give_unlike_sizes_ranks_and_dtypes(tmp_path):
    conv = nn.Conv1d(3, 2, 1)

    def model(x):
        if x.sum() > 0:
            part, factor, found = x[:, :, :1], x.sum().long(), x.new_zeros(0)
        else:
            part, factor, found = torch.cat([x, x], 2), x.mean(0), x[x < -3]
        return conv(part), x * factor, found

    export(model, torch.randn(2, 3, 5), tmp_path, dynamic_axes=[{0: "batch", 2: "time"}])
    run = mmrewrite.load(tmp_path)
    for x in (torch.randn(1, 3, 9) + 3, torch.randn(4, 3, 2) - 3, torch.randn(3, 3, 1) + 3):
        torch.testing.assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["openvino", pytest.param("tensorrt", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "options",
    [
        ("bilinear", "zeros", False),
        *(
            pytest.param(options, marks=pytest.mark.slow)
            for options in [
                ("bilinear", "reflection", True),
                ("nearest", "reflection", False),
                ("nearest", "border", True),
            ]
        ),
    ],
    ids=str,
)
def test_a_volume_is_sampled_by_gathers_and_an_image_is_not(tmp_path, backend, options):
    def model(x, grid):
        image = nn.functional.grid_sample(x[:, :, 0], grid[:, 0, ..., :2], *options)
        return nn.functional.grid_sample(x, grid, *options), image

    example = torch.randn(2, 2, 3, 4, 5), torch.randn(2, 2, 3, 4, 3)
    axes = [{0: "batch", 2: "depth"}, {0: "batch", 3: "points"}]
    result = mmrewrite.export(
        model, example, work_dir=tmp_path, backend=backend, dynamic_axes=axes, check=False
    )
    assert_fired(result, "sample_volume_by_gathers")
    for depth in (1, 6):
        x, grid = torch.randn(3, 2, depth, 4, 5), torch.randn(3, 2, 3, 7, 3) * 2
        grid[:, 1, 0, :2] = torch.tensor([[-1.0], [1.0]])
        torch.testing.assert_close(
            mmrewrite.load(tmp_path)(x, grid), model(x, grid), atol=1e-4, rtol=1e-4
        )
    graph = tmp_path / ("end2end.xml" if backend == "openvino" else "end2end.onnx")
    assert b"GridSample" in graph.read_bytes()
