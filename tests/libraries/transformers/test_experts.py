import pytest
import torch

import mmrewrite

pytest.importorskip("transformers.integrations.moe")


def test_grouped_products_with_idle_experts_and_spare_rows(deploy, tmp_path):
    weights = torch.randn(3, 4, 5)

    def experts(x, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, weights, ends)

    example = torch.randn(6, 4), torch.tensor([2, 4, 6], dtype=torch.int32)
    deploy(experts, *example, dynamic_axes=[{0: "rows"}, None], check=False)
    run = mmrewrite.load(tmp_path / "out")
    for rows, ends in (1, [0, 0, 1]), (9, [9, 9, 9]), (7, [1, 1, 4]):
        given = torch.randn(rows, 4), torch.tensor(ends, dtype=torch.int32)
        torch.testing.assert_close(run(*given), experts(*given))


def test_switch_experts_that_are_idle_or_full(deploy, tmp_path):
    from transformers.models.switch_transformers import modeling_switch_transformers as switch

    config = switch.SwitchTransformersConfig(d_model=4, d_ff=8, num_experts=3, expert_capacity=2)
    model, axes = switch.SwitchTransformersSparseMLP(config).eval(), [{0: "batch", 1: "length"}]
    result = deploy(model, torch.randn(2, 5, 4), dynamic_axes=axes, check=False)
    assert result.report.rules["switch_to_every_expert"].status == "fired"
    for x in torch.randn(1, 1, 4), torch.randn(3, 11, 4), torch.ones(2, 6, 4):
        torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(x), model(x))
