import pytest
import torch

import mmrewrite

qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")


@pytest.mark.parametrize("chunk", [6, 64])
def test_chunks_are_solved_by_blocks_with_random_or_equal_keys(chunk, deploy, tmp_path):
    def attend(*args):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return qwen.torch_chunk_gated_delta_rule(*args, chunk_size=chunk, **options)

    def operands():
        return *torch.randn(3, 2, chunk + 2, 2, 4), *torch.rand(2, 2, chunk + 2, 2)

    rules = deploy(attend, *operands(), check=False).report.rules
    assert rules["delta_rule_as_in_eager"].status == rules["delta_rule_by_blocks"].status == "fired"
    query, key, value, decay, beta = operands()
    worst = query, key * 0 + 1, value, decay * 0, beta * 0 + 1  # the triangle is all ones
    for args in (query, key, value, -decay, beta), worst:
        actual = mmrewrite.load(tmp_path / "out")(*args)
        torch.testing.assert_close(actual, attend(*args), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_an_example_of_one_chunk_serves_for_more(deploy, tmp_path):
    def attend(*args):
        return qwen.torch_chunk_gated_delta_rule(*args, use_qk_l2norm_in_kernel=True)[0]

    def operands(batch, length):
        return *torch.randn(3, batch, length, 2, 4), *-torch.rand(2, batch, length, 2)

    deploy(attend, *operands(2, 16), dynamic_axes=[{0: "batch", 1: "length"}] * 5, check=False)
    for args in operands(1, 5), operands(3, 141):
        actual = mmrewrite.load(tmp_path / "out")(*args)
        torch.testing.assert_close(actual, attend(*args), atol=1e-4, rtol=1e-4)
