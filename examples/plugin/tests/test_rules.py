import pytest
import torch
from mmrewrite_softclip.models import Clipped

import mmrewrite
from mmrewrite.testing import assert_fired, assert_no_trace


@pytest.mark.keep_rules("mmrewrite_softclip")
@pytest.mark.parametrize(
    ("backend", "rule"), [("onnxruntime", "softclip_from_tanh"), ("reference", "softclip_as_node")]
)
def test_the_rule_fires_and_keeps_the_numbers(isolated_rules, tmp_path, backend, rule):
    model = Clipped(4)
    with assert_no_trace(model):
        result = mmrewrite.export(model, (torch.rand(2, 4),), work_dir=tmp_path, backend=backend)
    assert_fired(result, rule)
    x = 10 * torch.randn(2, 4)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x))
