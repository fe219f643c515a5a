import pytest
import torch

import mmrewrite

transformers = pytest.importorskip("transformers")


def inputs(batch, length, overall=()):
    mask, is_global = torch.ones(batch, length, dtype=torch.long), torch.zeros(batch, length)
    mask[1:, length // 2 + 1 :] = 0
    for place in overall:
        is_global[place] = 1
    return torch.randint(3, 50, (batch, length)), mask, is_global.long()


def test_any_length_with_padding_and_any_global_tokens(deploy, tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 50}
    config = transformers.LongformerConfig(
        num_hidden_layers=1, attention_window=4, initializer_range=0.5, **sizes
    )
    model = transformers.LongformerModel(config).eval()
    deploy(model, *inputs(2, 8), dynamic_axes=[{0: "batch", 1: "length"}] * 3, check=False)
    run = mmrewrite.load(tmp_path / "out")
    for given in inputs(1, 1), inputs(3, 11), inputs(3, 13, [(0, 0), (0, 12), (1, 3), (0, 3)]):
        expected = model(*given).last_hidden_state
        torch.testing.assert_close(run(*given).last_hidden_state, expected, atol=1e-4, rtol=1e-4)
