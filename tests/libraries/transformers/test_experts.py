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
