"""The image tasks give each library's own answer, on other photos and sizes than the export's."""

import numpy as np
import pytest
import torch
from PIL import Image

from mmrewrite.deploy.sources import describe, load_model
from mmrewrite.deploy.tasks import find_task

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
NAMES = {"id2label": dict(enumerate(["ant", "bee", "cow"])), "initializer_range": 0.5}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Files of a landscape, a portrait and a small photo, from the two that scikit-learn ships."""
    china, flower = pytest.importorskip("sklearn.datasets").load_sample_images().images
    folder = tmp_path_factory.mktemp("photos")
    for number, pixels in enumerate([china, flower[:, 230:430], flower[::4, ::4]]):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return sorted(map(str, folder.iterdir()))


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def assert_same_scores(actual, expected):
    assert [each["label"] for each in actual[:3]] == [each["label"] for each in expected[:3]]
    scores = [[each["score"] for each in result] for result in (actual, expected)]
    np.testing.assert_allclose(*scores, atol=1e-4)


@torch.no_grad()
def scores_of(model, pixels, labels):
    scores = model.eval()(pixels[None])[0].softmax(0)
    return [
        {"label": labels[n], "score": scores[n].item()} for n in scores.argsort(descending=True)
    ]


def timm_answer(model, path):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return scores_of(
        model, transform(Image.open(path)), timm.data.ImageNetInfo().label_descriptions()
    )


def test_timm(deploy_task, without_torch, photos):
    spec = "timm:test_resnet"
    (actual,) = without_torch(deploy_task(spec, "--no-check"), photos[1:2])
    assert_same_scores(actual, timm_answer(load_model(spec).module, photos[1]))


def test_another_head_never_gets_the_published_labels():
    replaced = timm.create_model("test_resnet").eval()
    replaced.fc = torch.nn.Linear(replaced.fc.in_features, 10)
    specs = ["timm:test_resnet", "torchvision:squeezenet1_1"]
    for model in [*(load_model(x, options={"num_classes": 10}) for x in specs), describe(replaced)]:
        assert find_task(model).labels == list("0123456789")
    assert not load_model(specs[0], options={"num_classes": 0}).tasks


def test_torchvision_classification(unexported, photos):
    from torchvision.models import SqueezeNet1_1_Weights

    weights, source = (
        SqueezeNet1_1_Weights.DEFAULT,
        find_task(load_model("torchvision:squeezenet1_1")),
    )
    pixels = weights.transforms()(Image.open(photos[1]))
    expected = scores_of(source.model, pixels, weights.meta["categories"])
    assert_same_scores(unexported(source)(photos[1]), expected)


def test_torchvision_segmentation(unexported, photos):
    source = find_task(load_model("torchvision:lraspp_mobilenet_v3_large"))
    actual, expected = unexported(source)(photos[2]), source(photos[2])
    assert actual["labels"][:2] == ["__background__", "aeroplane"]
    assert np.shape(actual["map"]) == (107, 160)
    assert np.mean(np.not_equal(actual["map"], expected["map"])) < 1e-3


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_transformers_classification(unexported, photos, tmp_path, problem):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=32, problem_type=problem, **TINY, **NAMES)
    model = transformers.ViTForImageClassification(config)
    folder = saved(tmp_path, model, transformers.ViTImageProcessor(size=32))
    pipeline = transformers.pipeline("image-classification", str(folder))
    assert_same_scores(unexported(folder)(photos[0]), pipeline(photos[0]))


def tiny_detr(folder):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=6, init_std=0.5, **sides, **NAMES
    )
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80})
    return saved(folder, transformers.DetrForObjectDetection(config), processor)


@torch.no_grad()
def assert_same_boxes(actual, name, path, threshold=0.5):
    model = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor, image = transformers.AutoImageProcessor.from_pretrained(name), Image.open(path)
    outputs = model(**processor(image, return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, threshold, [image.size[::-1]])
    order = found["scores"].argsort(descending=True)
    labels = [model.config.id2label[n] for n in found["labels"][order].tolist()]
    assert [each["label"] for each in actual] == labels
    np.testing.assert_allclose(
        [each["score"] for each in actual], found["scores"][order], atol=1e-3
    )
    boxes = np.reshape([each["box"] for each in actual], (-1, 4))
    np.testing.assert_allclose(boxes, found["boxes"][order], atol=0.1)


def test_transformers_detection(unexported, photos, tmp_path):
    actual = unexported(tiny_detr(tmp_path))(photos[1], threshold=0)
    assert len(actual) == 6
    assert_same_boxes(actual, tmp_path, photos[1], threshold=0)


def tiny_segformer(folder):
    torch.manual_seed(0)
    ones = dict.fromkeys(["depths", "sr_ratios", "num_attention_heads", "mlp_ratios"], (1, 1))
    shape = {"hidden_sizes": [8, 8], "patch_sizes": [7, 3], "strides": [4, 2], **ones}
    config = transformers.SegformerConfig(
        num_encoder_blocks=2, decoder_hidden_size=8, **shape, **NAMES
    )
    model = transformers.SegformerForSemanticSegmentation(config)
    return saved(folder, model, transformers.SegformerImageProcessor(size=64))


def assert_same_map(actual, folder, path):
    segments = transformers.pipeline("image-segmentation", str(folder))(path)
    assert len(segments) > 1
    for each in segments:
        ours = np.equal(actual["map"], actual["labels"].index(each["label"]))
        assert np.mean(ours != (np.array(each["mask"]) > 0)) < 1e-3


def test_transformers_segmentation(unexported, photos, tmp_path):
    assert_same_map(unexported(tiny_segformer(tmp_path))(photos[1]), tmp_path, photos[1])


@pytest.mark.slow
def test_a_deployed_segformer(deploy_task, without_torch, photos, tmp_path):
    (actual,) = without_torch(deploy_task(tiny_segformer(tmp_path)), photos[1:2])
    assert_same_map(actual, tmp_path, photos[1])


@pytest.mark.slow
def test_pretrained_timm_resnet(deploy_task, without_torch, photos):
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    answers = without_torch(deploy_task("timm:resnet50.a1_in1k"), photos)
    for actual, path in zip(answers, photos, strict=True):
        assert_same_scores(actual, timm_answer(model, path))


@pytest.mark.slow
def test_pretrained_transformers_resnet(deploy_task, without_torch, photos):
    pipeline = transformers.pipeline("image-classification", "microsoft/resnet-50")
    answers = without_torch(deploy_task("microsoft/resnet-50"), photos)
    for actual, path in zip(answers, photos, strict=True):
        assert_same_scores(actual, pipeline(path, top_k=1000))


@pytest.mark.slow
def test_pretrained_detr(deploy_task, without_torch, photos):
    name = "facebook/detr-resnet-50"
    answers = without_torch(deploy_task(name), photos)
    assert any(answers)
    for actual, path in zip(answers, photos, strict=True):
        assert_same_boxes(actual, name, path)


@pytest.mark.slow
def test_a_deployed_yolos(deploy_task, without_torch, photos, tmp_path):
    torch.manual_seed(0)
    config = transformers.YolosConfig(image_size=[64, 96], num_detection_tokens=20, **TINY, **NAMES)
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 133})
    saved(tmp_path, transformers.YolosForObjectDetection(config), processor)
    (actual,) = without_torch(deploy_task(tmp_path), photos[1:2])
    assert actual
    assert_same_boxes(actual, tmp_path, photos[1])
