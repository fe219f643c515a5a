"""`portable` and `runtime_version` keep an ONNX file to what other runtimes can open."""

import onnx
import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.errors import ConfigError
from mmrewrite.onnx.releases import Limits


class Attention(nn.Module):
    def forward(self, x):
        heads = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in (x, x + 1, x * 2))
        return nn.functional.scaled_dot_product_attention(*heads)


def export(model, args, folder, cfg=None, check=True, **settings):
    cfg = {**(cfg or {}), "backend_config": settings}
    return mmrewrite.export(model, args, work_dir=folder, cfg=cfg, check=check)


def operators(result):
    return {node.op_type for node in onnx.load(result.files[0]).graph.node}


@pytest.mark.parametrize("portable", [False, True])
def test_attention_is_fused_unless_the_file_is_to_be_portable(tmp_path, portable):
    result = export(Attention(), (torch.randn(2, 5, 16),), tmp_path, portable=portable)
    assert ("MultiHeadAttention" in operators(result)) is not portable


def test_a_release_allows_the_operators_that_it_has():
    limits = Limits.of({"runtime_version": "1.23.2"})
    assert limits.allow("com.microsoft::GroupQueryAttention", "SimplifiedLayerNormalization")
    assert not limits.allow("com.microsoft::GroupQueryAttention", since="1.24")
    assert not limits.allow("com.microsoft::CausalConvWithState")
    assert Limits.of({"runtime_version": "1.32"}).allow("com.microsoft::CausalConvWithState")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime_version": "1.22"}, "oldest ONNX Runtime whose kernels are known is 1.23"),
        ({"runtime_version": "7.0"}, "known for 1.23 to"),
        ({"runtime_version": 1.30}, "in quotes"),
        ({"runtime_version": "latest"}, "in quotes"),
        ({"portable": "perhaps"}, "True or False"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        export(nn.ReLU(), (torch.ones(1),), tmp_path, **settings)
