import pytest
from torch import nn, randn
from torch.nn.attention import flex_attention as flex

import mmrewrite

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch):
    """The same eager arithmetic, without a second of Dynamo at each new size."""
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)


def examples(*sizes):
    return [(randn(b, 4, n, 8), randn(b, 2, n, 8), randn(b, 2, n, 8)) for b, n in sizes]


def test_modified_scores_and_a_mask_made_in_forward(agrees):
    bias, place = randn(4, 200), randn(200, 3)

    def attend(q, k, v):
        batch, _, n, _ = q.shape
        document = (q[:, 0, :, 0] > 0).cumsum(1)

        def modified(score, b, h, i, j):
            return score + bias[h][(i - j).abs()] + (place[i] * place[j]).sum() / n

        def earlier(b, h, i, j):  # the first query of a document sees nothing
            return (i > j) & (document[b, i] == document[b, j])

        mask = flex.create_block_mask(earlier, batch, None, n, n, device="cpu")
        wanted = flex.AuxRequest(lse=True)
        y, aux = flex.flex_attention(q, k, v, modified, mask, 0.3, True, return_aux=wanted)
        return y, aux.lse, flex.create_mask(earlier, batch, None, n, n, "cpu")

    fires = "flex_attention_unfused block_mask_any_size dense_mask_any_size"
    agrees(attend, *examples((2, 6), (3, 1), (1, 140)), fires=fires)


def test_a_mask_made_before(agrees):
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = flex.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 6, 6, device="cpu")

        def forward(self, q, k, v):
            return flex.flex_attention(q, k, v, block_mask=self.mask, enable_gqa=True)

    agrees(Causal(), *examples((2, 6), (3, 6)))


def test_reading_a_masks_tables_is_refused(deploy):
    def count(x):
        mask = flex.create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 6, 6, device="cpu")
        return x * mask.kv_num_blocks.sum()

    with pytest.raises(mmrewrite.ExportError, match=r"(?s)has no kv_num_blocks.*return x \*"):
        deploy(count, randn(2))
