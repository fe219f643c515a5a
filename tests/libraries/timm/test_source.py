import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from mmrewrite import ConfigError
from mmrewrite.deploy.sources import load_model, read_inputs

PHOTO = str(get_sample_data("grace_hopper.jpg", asfileobj=False))


def test_timm_prepares_images_as_its_model_says():
    timm = pytest.importorskip("timm")
    model = load_model("timm:test_resnet")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model.module))
    expected = transform(Image.open(PHOTO))[None]
    torch.testing.assert_close(read_inputs(model, [PHOTO]).args[0], expected)
    assert read_inputs(model).args[0].shape == expected.shape
    with pytest.raises(ConfigError, match=r"Did you mean 'resnet18\.a1_in1k'"):
        load_model("timm:resnet18.a1_in1")
