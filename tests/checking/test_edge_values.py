"""Faults that only real data shows are refused, and differences that are no fault are notes."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, ConfigError, ExportError, MismatchError
from mmrewrite.checking import hazards
from mmrewrite.checking.edge_values import LARGE_INTEGERS, STYLES
from mmrewrite.comparison import compare, limits_for

pytestmark = pytest.mark.usefixtures("no_rules")

CONFORMANCE = Path(__file__).parents[2] / "benchmarks" / "conformance"
MUTANTS = runpy.run_path(str(CONFORMANCE / "mutants.py"))["MUTANTS"]


def replace(target, function):
    @FUNCTION_REWRITERS.register_rewriter(target)
    def replacement(rewriter, *args, **kwargs):
        return function(*args, **kwargs)


@pytest.mark.parametrize("name", [name for name in MUTANTS if "costly" not in name])
def test_a_subtly_wrong_rule_is_caught_and_named(deploy, name):
    right, wrong, example, _, axes = MUTANTS[name]

    def target(*args):
        return right(*args)

    replace(target, wrong)
    with pytest.raises(MismatchError) as caught:
        deploy(lambda *args: target(*args), *example, dynamic_axes=axes)
    assert caught.value.culprits == ["replacement"]


def test_a_model_of_any_cost_is_probed_with_a_larger_batch(deploy, monkeypatch):
    monkeypatch.setattr("mmrewrite.checking.size_probes.LONG_PRODUCTS", -1)
    monkeypatch.setattr("mmrewrite.checking.size_probes.SMALL", 0)
    replace("torch.abs", lambda x: x.abs() * (torch.arange(x.shape[0]) < 8)[:, None])
    with pytest.raises(MismatchError, match="batch=9"):
        deploy(lambda x: torch.abs(x), torch.rand(1, 4), dynamic_axes=[{0: "batch"}])


@pytest.mark.parametrize("axis", range(3))
def test_each_element_is_judged_by_its_own_slice_on_any_axis(axis):
    expected = torch.rand(4, 5, 6, generator=torch.manual_seed(axis)) * 1e4 + 1e3
    expected.select(axis, 2).mul_(1e-5)
    actual, limits = expected * (1 + 1e-4), limits_for(expected, 1e-3)
    assert compare(expected, actual, limits).problem is None
    actual.select(axis, 2).mul_(1.1)
    assert "differs in" in compare(expected, actual, limits).problem


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_reduced_precision_does_not_hide_a_small_column(deploy, precision):
    class Head(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            return torch.cat([y[:, :4].sigmoid() * 1280, torch.tanh(y[:, 4:])], 1)

    model, samples = Head(nn.Linear(16, 6)), [(torch.randn(8, 16),) for _ in range(16)]
    cfg = {"backend_config": {"type": "onnxruntime", "precision": precision}}
    cfg |= {"calib_config": {"data": samples}} if precision == "int8" else {}
    assert deploy(model, *samples[0], cfg=cfg).report.status == "passed"
    replace("torch.tanh", lambda x: x.tanh() / 2)
    with pytest.raises(MismatchError):
        deploy(model, *samples[0], cfg=cfg)


@pytest.mark.parametrize("style", [*STYLES, *LARGE_INTEGERS.values()], ids=lambda s: s.name)
def test_edge_values_keep_the_dtype_and_what_operators_take_for_granted(style):
    generator = torch.manual_seed(0)
    square, corner = torch.randn(4, 4), torch.rand(5, 2)
    cases = [
        (torch.randn(3, 6).sort().values, lambda x: (x.diff() >= 0).all()),
        (torch.tensor([0, 3, 4, 9]), lambda x: (x.diff() >= 0).all()),
        (square + square.T, lambda x: torch.equal(x, x.T)),
        (square.tril(), lambda x: not x.triu(1).any()),
        (torch.cat([corner, corner + 1], 1), lambda x: (x[:, 2:] >= x[:, :2]).all()),
        (torch.ones(2, 5, dtype=torch.long), lambda x: ((x == 0) | (x == 1)).all()),
        (torch.randn(3, 3, dtype=torch.complex64), lambda x: x.isfinite().all()),
        (torch.tensor([9, 3, 200], dtype=torch.uint8), lambda x: x.dtype is torch.uint8),
    ]
    for example, holds in cases:
        if (made := style(example, example, generator)) is not None:
            assert (made.shape, made.dtype) == (example.shape, example.dtype) and holds(made)


def test_a_refusal_offers_the_range_that_then_works(deploy):
    replace("torch.abs", lambda x: x)
    model, x = lambda x: torch.abs(x), torch.tensor([0.25, 2.0, 1.0])
    with pytest.raises(MismatchError, match=r"value_ranges=\{'x': \(0.25, 2\)\}"):
        deploy(model, x)
    cfg = {"onnx_config": {"value_ranges": {"x": [0, None]}}}
    folder = deploy(model, x, cfg=cfg).work_dir
    assert mmrewrite.check(model, folder).status == "passed"
    runner = mmrewrite.load(folder)
    assert runner(x * 1e6).tolist() == (x * 1e6).tolist()
    for outside in (-x, x * torch.nan):
        with pytest.raises(ExportError, match="x holds"):
            runner(outside)


def test_the_whole_of_a_declared_range_is_probed(deploy):
    replace("torch.abs", lambda x: x.clamp(0.0, 5e6))
    with pytest.raises(MismatchError):
        deploy(lambda x: torch.abs(x), torch.rand(4), value_ranges={"x": (0, 6e6)})


@pytest.mark.parametrize(
    "ranges, message",
    [
        ({"y": (0, 1)}, "not an input"),
        ({"x": (1, 0)}, "least value first"),
        ({"x": 3}, "a pair"),
        ({"x": ("low", 1)}, "a number"),
        ({"x": (2, 3)}, "The example doesn't fit"),
    ],
)
def test_a_bad_value_range(deploy, ranges, message):
    with pytest.raises(ConfigError, match=message):
        deploy(lambda x: x + 1, torch.rand(3), value_ranges=ranges)


def test_a_range_holds_for_each_tensor_of_a_nested_argument(deploy):
    batch = {"a": torch.rand(2), "b": torch.rand(2)}
    result = deploy(lambda batch: batch["a"] + batch["b"], batch, value_ranges={"batch": (0, 1)})
    with pytest.raises(ExportError, match=r"batch\.b"):
        mmrewrite.load(result.work_dir)({**batch, "b": batch["b"] + 1})


@pytest.mark.parametrize(
    "target, right, other, note",
    [
        ("torch.relu", torch.relu, lambda x: x.nan_to_num().clamp(min=0), "NaN"),
        ("torch.exp", torch.exp, lambda x: x.exp().clamp(max=1e38).where(x < 88.7, 7), "overflows"),
        (
            "torch.argsort",
            torch.argsort,
            lambda x: x.shape[-1] - 1 - x.flip(-1).argsort(),
            "order PyTorch leaves open",
        ),
    ],
)
def test_a_difference_where_no_result_is_right_is_a_note(deploy, target, right, other, note):
    replace(target, other)
    check = deploy(lambda x: right(x), torch.randn(4, 9)).report.check
    assert check.status == "passed" and any(note in text for text in check.notes)


def test_the_order_of_a_stable_sort_is_not_open(deploy):
    replace("torch.argsort", lambda x, stable: x.shape[-1] - 1 - x.flip(-1).argsort())
    with pytest.raises(MismatchError):
        deploy(lambda x: torch.argsort(x, stable=True), torch.randn(4, 9))


@pytest.mark.parametrize(
    "target, right, wrong, example",
    [
        ("torch.amax", lambda x: torch.amax(x), lambda x: x[-1], torch.tensor([1, 4, 6, 9])),
        ("torch.t", lambda x: torch.t(x), lambda x: x, torch.tensor([[3.0, 2], [2, 1]])),
    ],
)
def test_the_examples_order_or_symmetry_may_be_chance(deploy, target, right, wrong, example):
    replace(target, wrong)
    with pytest.raises(MismatchError, match="values in no order"):
        deploy(right, example)


def test_a_number_that_python_compares_is_tried(deploy):
    def model(x, step):
        return x * 2 if not torch.compiler.is_exporting() and step.item() == 4321 else x + 0 * step

    with pytest.raises(MismatchError, match="the value 4321"):
        deploy(model, torch.rand(3), torch.tensor(5))


def endless_in_torch(x):
    while not torch.compiler.is_exporting() and x.abs().sum() == 0:
        x = x * 2
    return x + 1


def greedy(n):
    return n + 1 if torch.compiler.is_exporting() else n + torch.ones(n.abs().max() + 1)[:1].long()


@pytest.mark.parametrize(
    "model, example", [(endless_in_torch, torch.rand(3)), (greedy, torch.tensor([5, 2, 7]))]
)
def test_a_probe_that_runs_away_in_the_original_is_left_out(deploy, model, example):
    assert deploy(model, example).report.status == "passed"


def test_a_loop_of_plain_python_is_stopped_too():
    with pytest.raises(hazards.Runaway), hazards.time_limit(0.05):
        while True:
            pass


def test_a_model_that_rejects_edge_values_says_so(deploy):
    check = deploy(lambda p: F.normalize(p, dim=0, eps=0.0), torch.rand(4)).report.check
    assert check.status == "passed" and "zeros" in check.rejected
