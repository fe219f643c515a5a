"""Sizes that are advised or delivered were checked, and the runner holds calls to them."""

import itertools
import json

import pytest
import torch

import mmrewrite
from mmrewrite import FUNCTION_REWRITERS, Axis, ExportError, MismatchError
from mmrewrite.runtime.conditions import satisfied

pytestmark = pytest.mark.usefixtures("no_rules")

TWO = [{0: "m"}, {0: "n"}]


def padded_together(a, b):
    batch = a.new_zeros(2, a.shape[0] if a.shape[0] > b.shape[0] else b.shape[0])
    batch[0, : a.shape[0]], batch[1, : b.shape[0]] = a, b
    return batch


def accepted(folder, model, sizes):
    """List the sizes that the runner takes, at each of which it must be right."""
    runner, taken = mmrewrite.load(folder), []
    for lengths in sizes:
        args = [torch.rand(length) for length in lengths]
        try:
            result = runner(*args)
        except ExportError as error:
            assert "failed on this input" not in str(error)
            continue
        torch.testing.assert_close(result, model(*args))
        taken.append(lengths)
    return taken


def test_a_condition_on_two_axes_is_advised_whole_and_delivered_on_request(deploy):
    example = torch.rand(8), torch.rand(10)
    with pytest.raises(MismatchError, match=r"Sizes that would work: m <= n\..*narrow=True"):
        deploy(padded_together, *example, dynamic_axes=TWO)
    with pytest.warns(UserWarning, match="m <= n"):
        result = deploy(padded_together, *example, dynamic_axes=TWO, narrow=True)
    assert result.report.status == "passed"
    for name in ("manifest.json", "report.json"):
        assert "m <= n" in json.dumps(json.loads((result.work_dir / name).read_text()))
    grid = list(itertools.product(range(1, 13), repeat=2))
    assert accepted(result.work_dir, padded_together, grid) == [(m, n) for m, n in grid if m <= n]
    assert mmrewrite.check(padded_together, result.work_dir).status == "passed"


def test_ranges_that_are_safe_only_one_axis_at_a_time_are_refused(deploy):
    axes = [{0: Axis("m", min=7, max=10)}, {0: Axis("n", min=8, max=12)}]
    with pytest.raises(MismatchError):
        deploy(padded_together, torch.rand(8), torch.rand(10), dynamic_axes=axes)


@pytest.mark.parametrize(
    "wrong, sizes",
    [
        (lambda x: x.abs() * (torch.arange(x.shape[0]) < 300), range(1, 301)),
        (lambda x: x.abs() + x.shape[0] % 4, range(4, 401, 4)),
    ],
)
def test_a_range_is_found_by_trial_where_capture_assumed_nothing(deploy, wrong, sizes):
    FUNCTION_REWRITERS.register_rewriter("torch.abs")(lambda rewriter, x: wrong(x))
    cfg = {"onnx_config": {"narrow": True}}
    with pytest.warns(UserWarning, match="these sizes only"):
        result = deploy(lambda x: torch.abs(x), torch.rand(8), dynamic_axes=[{0: "n"}], cfg=cfg)
    taken = accepted(result.work_dir, torch.abs, [(n,) for n in range(1, 401)])
    assert taken == [(n,) for n in sizes]


def test_wrong_values_and_the_users_own_inputs_are_not_narrowed_away(deploy):
    own = [(torch.rand(9), torch.rand(3))]
    example = torch.rand(8), torch.rand(10)
    with pytest.raises(MismatchError, match="check_inputs"):
        deploy(padded_together, *example, dynamic_axes=TWO, narrow=True, check_inputs=own)
    FUNCTION_REWRITERS.register_rewriter("torch.abs")(lambda rewriter, x: x)
    with pytest.raises(MismatchError) as caught:
        deploy(lambda x: torch.abs(x), torch.rand(8), dynamic_axes=[{0: "n"}], narrow=True)
    assert "Sizes that would work" not in str(caught.value)


def test_a_condition_takes_any_axis_name_and_runs_no_code():
    assert satisfied("max(the height, w) % 2 == 0 and w < 9", {"the height": 6, "w": 3})
    assert not satisfied("h // (w - 3) > 0", {"h": 6, "w": 3})
    for text in ("print(h)", "h.real", "other > 1", "h >"):
        with pytest.raises(ValueError):
            satisfied(text, {"h": 1})


def padding_mask(a, b):
    size = [max(sizes) for sizes in zip(a.shape, b.shape, strict=True)]
    batch, mask = a.new_zeros([2, *size]), a.new_ones([2, *size])
    for image, slot, hole in zip((a, b), batch, mask, strict=True):
        slot[: image.shape[0], : image.shape[1]].copy_(image)
        hole[: image.shape[0], : image.shape[1]] = 0
    return batch.sum(), mask[:, ::2, ::2]


def test_a_lucky_pass_does_not_clear_an_assumption(tmp_path):
    axes = [{0: "h0", 1: "w0"}, {0: "h1", 1: "w1"}]
    example = torch.rand(4, 6), torch.rand(5, 3)
    with pytest.warns(UserWarning, match="these sizes only"):
        mmrewrite.export(padding_mask, example, work_dir=tmp_path, dynamic_axes=axes, narrow=True)
    sizes = itertools.product(itertools.product(range(1, 8), repeat=2), repeat=2)
    assert len(accepted(tmp_path, padding_mask, sizes)) > 100
