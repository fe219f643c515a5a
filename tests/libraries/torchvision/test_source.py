import re
from unittest import mock

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from mmrewrite.deploy.sources import load_model, read_inputs

PHOTO = str(get_sample_data("grace_hopper.jpg", asfileobj=False))


def test_torchvision_prepares_images_as_its_weights_say():
    from torchvision.models import SqueezeNet1_1_Weights

    model = load_model("torchvision:squeezenet1_1")
    expected = SqueezeNet1_1_Weights.DEFAULT.transforms()(Image.open(PHOTO))
    torch.testing.assert_close(read_inputs(model, [PHOTO]).args[0], expected[None])
    assert read_inputs(model, [PHOTO, PHOTO], (40, 32)).args[0].shape == (2, 3, 32, 40)


def settings_of(model):
    return [
        (name, type(layer), {k: v for k, v in vars(layer).items() if isinstance(v, (int, float))})
        for name, layer in model.eval().named_modules()
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("googlenet", {"init_weights": False}),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {"weights_backbone": None}),
        pytest.param("inception_v3", {"init_weights": False}, marks=pytest.mark.slow),
        pytest.param("retinanet_resnet50_fpn", {"weights_backbone": None}, marks=pytest.mark.slow),
        pytest.param(
            "fcn_resnet50", {"weights_backbone": None, "aux_loss": True}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_checkpoint_keeps_the_settings_of_published_weights(tmp_path, name, options):
    from torchvision import models

    published = models.get_model(name, **options).state_dict()
    with mock.patch.object(models.WeightsEnum, "get_state_dict", return_value=published):
        expected = models.get_model(name, weights="DEFAULT")
    for weights in (published, expected.state_dict()):  # GoogLeNet loses its auxiliary heads
        torch.save(weights, tmp_path / "w.pth")
        with mock.patch("torchvision.models._api.load_state_dict_from_url") as download:
            model = load_model(f"torchvision:{name}.DEFAULT", tmp_path / "w.pth")
        assert not download.called and not model.notes
        assert settings_of(model.module) == settings_of(expected)
        torch.testing.assert_close(model.module.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_fine_tuned_model_keeps_the_settings_and_has_its_own_classes(tmp_path):
    from torchvision.models import googlenet

    options = {"num_classes": 3, "aux_logits": False, "init_weights": False}
    tuned, x = googlenet(transform_input=True, **options).eval(), torch.randn(2, 3, 40, 40)
    torch.save(tuned.state_dict(), tmp_path / "w.pth")
    model = load_model("torchvision:googlenet.DEFAULT", tmp_path / "w.pth", options=options)
    assert model.module.transform_input and torch.equal(model.module(x), tuned(x))
    bare = load_model("torchvision:googlenet", tmp_path / "w.pth", options=options)
    assert "transform_input=True" in bare.notes[0] and "googlenet.DEFAULT" in bare.notes[0]


def test_mnasnet_loads_with_or_without_its_metadata(tmp_path):
    from safetensors.torch import save_file
    from torchvision.models import mnasnet0_5

    model = mnasnet0_5()
    torch.save(torch.nn.DataParallel(model).state_dict(), tmp_path / "w.pth")
    save_file(model.state_dict(), tmp_path / "w.safetensors")
    for file in tmp_path.iterdir():
        loaded = load_model("torchvision:mnasnet0_5", file).module
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:A new version of MNASNet")
def test_older_forms_of_torchvisions_checkpoints(tmp_path):
    from torchvision import models

    old = models.mnasnet0_5()
    (versioned := type(old.state_dict())())._metadata = {"": {"version": 1}}
    old.load_state_dict(versioned, strict=False)  # gives it the first version's layers
    dense, plain = models.densenet121(), models.segmentation.fcn_resnet50(weights_backbone=None)
    dotted = {
        re.sub(r"(layer\d+\.\w+)([12])\.", r"\1.\2.", key): value
        for key, value in dense.state_dict().items()
    }
    assert "features.denseblock1.denselayer1.norm.1.weight" in dotted
    x = torch.rand(1, 3, 32, 32)
    for name, model, weights in [
        ("mnasnet0_5", old, torch.nn.ModuleDict({"model": old}).state_dict()),
        ("densenet121.DEFAULT", dense, dotted),
        ("fcn_resnet50.DEFAULT", plain, plain.state_dict()),  # has no auxiliary head
    ]:
        torch.save(weights, tmp_path / "w.pth")
        loaded = load_model(f"torchvision:{name}", tmp_path / "w.pth").module
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(loaded(x), model.eval()(x))
