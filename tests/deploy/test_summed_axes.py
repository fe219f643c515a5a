import pytest
import torch

import mmrewrite

AXES = [{0: "old"}, {0: "new"}, {0: "old + new"}]


def joined(old, new, weights):
    return torch.cat([old, new]) * weights


def test_an_axis_that_is_a_sum_is_probed_and_enforced(deploy, tmp_path):
    result = deploy(joined, torch.rand(3), torch.rand(4), torch.rand(7), dynamic_axes=AXES)
    assert result.report.status == "passed"
    assert len({probe.sizes["old"] for probe in result.report.check.probes}) > 3
    run, inputs = mmrewrite.load(tmp_path / "out"), [torch.rand(n) for n in (9, 1, 10)]
    torch.testing.assert_close(run(*inputs), joined(*inputs))
    with pytest.raises(mmrewrite.ExportError, match=r"takes \[old \+ new\]"):
        run(*inputs[:2], torch.rand(1))


def test_a_fault_at_some_sums_is_found(deploy):
    def model(old, new, weights):
        return joined(old, new, weights) * {True: 1, False: 2}[bool(weights.shape.numel() < 40)]

    with pytest.raises(mmrewrite.ExportError):
        deploy(model, torch.rand(3), torch.rand(4), torch.rand(7), dynamic_axes=AXES)


def test_a_name_that_the_example_contradicts_is_only_a_name(deploy, tmp_path):
    def model(old, new, other):
        return old.sum() + new.sum() + other

    deploy(model, torch.rand(3), torch.rand(4), torch.rand(5), dynamic_axes=AXES, check=False)
    inputs = [torch.rand(n) for n in (2, 2, 9)]
    torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(*inputs), model(*inputs))
