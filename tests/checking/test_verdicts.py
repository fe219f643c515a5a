"""Wrong files are refused, and right ones aren't, whatever rounding does to them."""

import warnings

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, SYMBOLICS_REGISTER, Axis, ExportError, MismatchError

pytestmark = pytest.mark.usefixtures("no_rules")


def replace(target, function):
    @FUNCTION_REWRITERS.register_rewriter(target)
    def replacement(rewriter, *args, **kwargs):
        return function(*args, **kwargs)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x,  # right for the positive example
        lambda x: x.clamp(0, 6),  # right for small values
        lambda x: x.clamp(min=0) * 1.005,
        lambda x: x.clamp(min=0)[None],
        lambda x: x.sqrt().square(),
    ],
)
def test_faults_that_the_example_hides(deploy, wrong):
    replace("torch.relu", wrong)
    with pytest.raises(MismatchError) as caught:
        deploy(lambda x: torch.relu(x) * 1e-3, torch.rand(4, 5))
    assert (caught.value.stage, caught.value.culprits) == ("rules", ["replacement"])


@pytest.mark.parametrize("fill", [-1e4, -1e9, -torch.inf])
def test_the_fill_value_of_a_mask_does_not_set_the_scale(deploy, fill):
    replace("torch.tanh", lambda x: x.clamp(-1, 1))
    with pytest.raises(MismatchError):
        deploy(lambda x: torch.tanh(x).masked_fill(x < 0, fill), torch.randn(4, 5))


def test_integers_are_compared_exactly(deploy):
    replace("torch.abs", lambda x: x.abs() + 1)
    with pytest.raises(MismatchError):
        deploy(lambda x: torch.abs(x), torch.tensor([2**60, -(2**60)]))


def test_a_full_mask_is_also_tried_padded_and_ids_stay_valid(deploy):
    table = nn.Embedding(7, 3)
    args = torch.randint(0, 7, (2, 5)), torch.ones(2, 5, dtype=torch.long)
    model = lambda ids, mask: torch.mul(table(ids), mask[..., None]).sum(1)  # noqa: E731
    report = deploy(model, *args, dynamic_axes=[{0: "batch", 1: "length"}] * 2).report
    assert {probe.status for probe in report.check.probes} == {"passed"}
    replace("torch.mul", lambda x, mask: x)
    with pytest.raises(MismatchError, match="other values"):
        deploy(model, *args)


def test_check_inputs_are_compared_and_rejected_ones_dropped(deploy):
    table = nn.Embedding(100, 2)
    args = (torch.tensor([1, 2, 1]),)
    report = deploy(table, *args, check_inputs=[(torch.tensor([1, 2, 500]),)]).report
    assert [p.status for p in report.check.probes if "check_inputs" in p.name] == ["dropped"]
    replace("torch.embedding", lambda weight, ids, *rest: weight[ids % 50])
    with pytest.raises(MismatchError, match=r"check_inputs\[0\]"):
        deploy(
            table, *args, check_inputs=[mmrewrite.Inputs((), {"input": torch.tensor([1, 2, 99])})]
        )


def cancelling():
    hilbert = 1 / (torch.arange(6.0)[:, None] + torch.arange(6.0) + 1)
    inverse = torch.linalg.inv(hilbert.double()).float()
    return lambda x: (x.tanh() @ hilbert) @ inverse


def boxes_and_tied_scores():
    corner = torch.rand(40, 2) * 9
    return torch.cat([corner, corner + 4], 1), torch.rand(40)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (lambda x: x.relu().topk(40).indices, torch.randn(3, 50)),
        lambda: (lambda x: (x.exp().log() - x + 1).topk(5).indices, torch.randn(3, 50)),
        lambda: (cancelling(), torch.randn(9, 6)),
        lambda: (lambda x: (x - x.mean(1, keepdim=True)).sum(1), torch.randn(4, 999) * 50),
        lambda: (
            lambda b, s: torchvision.ops.nms(b, (s * 3).floor(), 0.3),
            *boxes_and_tied_scores(),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Part of the check")
def test_rounding_raises_no_alarm(deploy, make):
    assert deploy(*make()).report.status != "failed"


def test_rounding_does_not_excuse_a_fault_beside_it(deploy):
    replace("torch.topk", lambda x, k: x.roll(1, 1).topk(k))
    with pytest.raises(MismatchError):
        deploy(lambda x: torch.topk(x.relu(), 40)[1], torch.randn(3, 50))


def noisy(x):
    return x + torch.randn_like(x), x.cos()


def test_a_random_output_is_reported_as_not_compared(deploy):
    with pytest.warns(UserWarning, match="output.0 is random by design"):
        report = deploy(noisy, torch.rand(4, 5)).report
    assert report.status == "not run" and "output.1" in report.check.probes[0].errors
    with pytest.raises(ExportError, match="strict"):
        deploy(noisy, torch.rand(4, 5), cfg={"rewrite_config": {"strict": True}})


def test_randomness_that_is_frozen_or_scaled_is_refused(deploy):
    with pytest.raises(MismatchError, match="same on every call"):
        deploy(lambda x: x + float(np.random.rand()), torch.rand(4, 5))
    replace("torch.randn_like", lambda x: torch.randn(x.shape) * 5)
    with pytest.raises(MismatchError, match="spread"):
        deploy(noisy, torch.rand(4, 5))


def test_a_custom_operator_without_a_kernel_is_not_run(deploy):
    @SYMBOLICS_REGISTER.register_symbolic("relu", is_pytorch=True)
    def custom_relu(symbolic_wrapper, g, x):
        return g.op("acme::Relu", x)

    with pytest.warns(UserWarning, match="acme::Relu"):
        report = deploy(nn.ReLU(), torch.rand(3)).report
    assert report.status == "not run"
    assert report.parts[0].custom_operators == {"acme::Relu": ["custom_relu"]}


def test_an_export_without_the_check_says_so(deploy):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="mmrewrite")
        assert deploy(nn.ReLU(), torch.rand(3), check=False).report.status == "not run"


def padded_to_seven(x):
    if x.shape[0] % 7:
        return x + 1
    return x


def nested_thresholds(x):
    if x.shape[0] > 100:
        x = x * 1
        if x.shape[0] > 3000:
            return x + 1
    return x


@pytest.mark.parametrize(
    "model, line, remedy",
    [
        (padded_to_seven, "if x.shape[0] % 7:", Axis("n", multiple_of=7)),
        (lambda x: x + 1 if x.shape[0] > 5000 else x, "x.shape[0] > 5000", Axis("n", max=5000)),
        (lambda x: x + 1 if x.shape[0] < 3 else x, "x.shape[0] < 3", Axis("n", min=3)),
        (nested_thresholds, "x.shape[0] > 3000", Axis("n", max=3000)),
    ],
)
def test_an_assumption_is_refused_with_a_range_that_then_works(deploy, model, line, remedy):
    with pytest.raises(MismatchError) as caught:
        deploy(model, torch.rand(14), dynamic_axes=[{0: "n"}])
    assert line in str(caught.value) and repr(remedy) in str(caught.value)
    assert (caught.value.stage, caught.value.culprits) == ("capture", [])
    assert deploy(model, torch.rand(14), dynamic_axes=[{0: remedy}]).report.status == "passed"


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + 1 if x.shape[0] == 777 else x,
        lambda x: x + 1 if x.shape[0] == x.shape[1] else x,
        lambda x: x + 1 if x.numel() > 100_000 else x,
        lambda x: x / len(x),
    ],
)
def test_other_assumptions(deploy, model):
    with pytest.raises(MismatchError, match="capture, which assumed"):
        deploy(model, torch.rand(4, 9), dynamic_axes=[{0: "h", 1: "w"}])


def test_a_harmless_assumption_is_reported_as_such(deploy):
    def chunked(x):
        return x.cos() if x.shape[0] < 300 else torch.cat([part.cos() for part in x.split(100)])

    check = deploy(chunked, torch.rand(4), dynamic_axes=[{0: "n"}]).report.check
    assert check.status == "passed" and "harmless" in check.assumptions[0].verdict


def test_an_assumption_too_far_to_probe_limits_the_range(deploy):
    with pytest.warns(UserWarning, match="too large to probe"):
        result = deploy(
            lambda x: x + 1 if x.shape[0] > 10**8 else x, torch.rand(4), dynamic_axes=[{0: "n"}]
        )
    with pytest.raises(ExportError, match="outside"):
        mmrewrite.load(result.work_dir)(torch.zeros(1).expand(10**8 + 1))


def test_a_model_that_moves_by_itself_is_not_excused_as_rounding(deploy):
    def model(x):
        return x * np.random.default_rng().uniform(1, 2, 8).mean()

    with pytest.raises(mmrewrite.MismatchError, match="changes from call to call under one seed"):
        deploy(model, torch.randn(4, 4))
    assert not torch.are_deterministic_algorithms_enabled()


def test_among_many_ties_the_lowest_indices_may_win(deploy):
    """PyTorch's sort and twenty random orders all pick ones, where ONNX picks the few zeros."""
    marks = (torch.arange(4000) >= 4).float()

    def model(x):
        return marks[(x * 0).sort(descending=True).indices[:4]] + x[:4]

    result = deploy(model, torch.rand(4000))
    x = torch.rand(4000)
    torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), x[:4])
