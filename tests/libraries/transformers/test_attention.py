import pytest
import torch

import mmrewrite

sdpa = pytest.importorskip("transformers.integrations.sdpa_attention")


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.every(2)
def test_only_causal_attention_without_a_mask_asks_about_the_length(is_causal, deploy, tmp_path):
    def attend(x):
        return sdpa.sdpa_attention_forward(None, x, x, x, None, is_causal=is_causal)[0]

    result = deploy(attend, torch.randn(1, 2, 5, 4), dynamic_axes=[{2: "length"}])
    assert any("length > 1" in str(item) for item in result.report.check.assumptions) == is_causal
    for length in 1, 9:
        x = torch.randn(1, 2, length, 4)
        torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(x), attend(x))
