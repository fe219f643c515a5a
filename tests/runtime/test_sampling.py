import numpy as np
import pytest
import torch

from mmrewrite import ExportError
from mmrewrite.runtime.tasks.generation.sampling import Sampler


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 5, 1.0), (2.0, 0, 0.7), (1.5, 6, 0.8)]
)
def test_tokens_are_drawn_as_often_as_in_transformers(temperature, top_k, top_p):
    transformers = pytest.importorskip("transformers")
    logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    scores = transformers.TopKLogitsWarper(top_k or 12)(None, logits / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    sample = Sampler(temperature, top_k, top_p, 1.0, seed=0)
    counts = np.bincount([sample(logits[0].numpy(), []) for _ in range(4000)], minlength=12)
    assert ((counts > 0) == (expected > 0)).all()
    np.testing.assert_allclose(counts / 4000, expected, atol=0.025)


def test_no_token_is_chosen_from_nan():
    with pytest.raises(ExportError, match="logit of nan"):
        Sampler(0.0, None, 1.0, 1.0, None)(np.array([1.0, np.nan, 2.0]), [])
