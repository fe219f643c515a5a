"""Models that live on a GPU. All of this is skipped without one."""

import copy

import pytest
import torch
import torchvision
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, ExportError, MismatchError
from mmrewrite.graph import trace_module

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BATCH = [{0: "batch"}]


def convolutions():
    """Wide enough for cuDNN to choose TF32."""
    torch.manual_seed(0)
    layers = [part for _ in range(12) for part in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
    for conv in layers[::2]:
        nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(*layers).eval(), (64, 32, 32)


def resnet():
    return torchvision.models.resnet18().eval(), (3, 64, 64)


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2).eval(), (16, 64)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(64, 64, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def recurrent():
    return Recurrent().eval(), (16, 64)


class Branching(nn.Module):
    def forward(self, x):
        for _ in range(int(x.abs().max().clamp(max=4))):
            x = x / 2
        return x.sin() if x.sum() > 0 else x.cos()


def branching():
    return Branching(), (8,)


def assert_gives_the_cpus_results(folder, model, shape):
    run = mmrewrite.load(folder, trust_code=True)
    for batch in (1, 5):
        x = torch.randn(batch, *shape)
        with torch.no_grad():
            expected = model(x)
        for device in ("cpu", "cuda"):
            error = (run(x.to(device)).cpu() - expected).abs().max()
            assert error <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        *((make, "onnxruntime") for make in (convolutions, resnet, transformer)),
        *((make, "onnxruntime") for make in (recurrent, branching)),
        *((convolutions, backend) for backend in ("torchscript", "aotinductor")),
        *((transformer, backend) for backend in ("torchscript", "aotinductor")),
    ],
)
def test_the_file_gives_the_results_of_float32(deploy, make, backend):
    model, shape = make()
    on_gpu, x = copy.deepcopy(model).cuda(), torch.randn(2, *shape, device="cuda")
    result = deploy(on_gpu, x, backend=backend, dynamic_axes=BATCH)
    assert result.report.status == "passed"
    assert_gives_the_cpus_results(result.work_dir, model, shape)
    assert mmrewrite.check(on_gpu, result.work_dir, trust_code=True).status == "passed"


def test_tf32_in_products_raises_no_alarm_and_stays_chosen(deploy):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(24))).cuda()
    torch.set_float32_matmul_precision("high")
    try:
        assert deploy(model, torch.randn(64, 256, device="cuda")).report.status == "passed"
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_half_precision(deploy):
    model, shape = resnet()
    x = torch.randn(2, *shape, device="cuda").half()
    assert deploy(model.cuda().half(), x, dynamic_axes=BATCH).report.status == "passed"


def test_the_model_and_the_generator_are_left_as_they_were(deploy):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).cuda(), torch.randn(2, 4).cuda()
    state = torch.cuda.get_rng_state()
    deploy(model, x)
    assert model.training
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert torch.equal(torch.cuda.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:Part of the check could not run")
def test_a_random_function_leaves_the_generator_as_it_was(deploy):
    x = torch.randn(8, 64).cuda()
    state = torch.cuda.get_rng_state()
    result = deploy(lambda x: x + torch.rand_like(x), x)
    assert "random by design" in result.report.not_run[0]
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_probe_out_of_range_leaves_the_gpu_usable(deploy):
    """On a GPU a bad index is no exception: it ends every later call in the process."""

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4)

        def forward(self, x):
            return x + self.table(torch.arange(x.shape[1], device=x.device))

    x = torch.randn(2, 8, 4).cuda()
    result = deploy(Positions().cuda(), x, dynamic_axes=[{0: "batch", 1: "length"}])
    assert result.report.status == "passed"
    assert torch.equal((x + 0).cpu(), x.cpu())


def test_a_wrong_rule_is_named(deploy, no_rules):
    @FUNCTION_REWRITERS.register_rewriter("torch.tanh")
    def rough(rewriter, x):
        return x.clamp(-1, 1)

    with pytest.raises(MismatchError) as caught:
        deploy(lambda x: torch.tanh(x) + 1, torch.randn(3, 4).cuda())
    assert [name.rpartition(".")[2] for name in caught.value.culprits] == ["rough"]


def test_a_branch_on_a_size_is_refused_with_its_line(deploy, no_rules):
    def model(x):
        return x * 2 if x.shape[0] > 20 else x

    with pytest.raises(ExportError, match=r"x.shape\[0\] > 20"):
        deploy(model, torch.randn(3, 4).cuda(), dynamic_axes=BATCH)


def test_a_traced_module_runs_there():
    model, shape = resnet()
    traced = trace_module(model.cuda(), torch.randn(2, *shape).cuda())
    x = torch.randn(3, *shape).cuda()
    torch.testing.assert_close(traced(x), model(x))


def test_an_int8_export(deploy):
    model, shape = resnet()
    data = [(torch.randn(2, *shape).cuda(),) for _ in range(8)]
    cfg = {"backend_config": {"precision": "int8"}, "calib_config": {"data": data}}
    result = deploy(model.cuda(), *data[0], cfg=cfg, dynamic_axes=BATCH)
    assert result.report.status == "passed"
    expected, actual = model(*data[1]).cpu(), mmrewrite.load(result.work_dir)(*data[1]).cpu()
    assert (actual - expected).norm() / expected.norm() < 0.1
