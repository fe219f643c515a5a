import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from mmrewrite import ConfigError
from mmrewrite.deploy.sources import SourcedModel, read_inputs
from mmrewrite.deploy.sources.shapes import parse_shape


class Pair(nn.Module):
    def forward(self, x, mask=None, k=1):
        return x


PAIR = SourcedModel(Pair())
A, B = torch.arange(6.0).view(2, 3), torch.tensor([True, False])


@pytest.mark.parametrize("text", ["1x3x8", "1X3X8", "1,3,8", "(1, 3, 8)", " 1 x 3 x 8 "])
def test_a_shape_as_people_write_it(text):
    assert read_inputs(PAIR, [text]).args[0].shape == (1, 3, 8)


def test_keywords_dtypes_and_constants():
    example = read_inputs(PAIR, ["2x3", "mask=2:bool", "k=value:5"])
    assert (example.args[0].dtype, example.kwargs["mask"].dtype) == (torch.float32, torch.bool)
    assert example.kwargs["k"] == 5


def test_a_model_that_starts_with_a_lookup_gets_valid_ids():
    ids = read_inputs(SourcedModel(nn.Sequential(nn.Embedding(7, 2))), ["4x50"]).args[0]
    assert (ids.dtype, ids.min(), ids.max()) == (torch.int64, 0, 6)


@pytest.mark.parametrize(
    ("name", "save", "args", "kwargs"),
    [
        ("a.npy", lambda p: np.save(p, np.asfortranarray(A.numpy().astype(">f4"))), (A,), {}),
        ("a.npz", lambda p: np.savez(p, A, B), (A, B), {}),
        ("a.npz", lambda p: np.savez(p, mask=B, x=A), (), {"x": A, "mask": B}),
        ("a.pt", lambda p: torch.save(A, p), (A,), {}),
        ("a.pt", lambda p: torch.save((A, B), p), (A, B), {}),
        ("a.pt", lambda p: torch.save({"args": [A], "kwargs": {"k": 2}}, p), (A,), {"k": 2}),
    ],
)
def test_tensor_files(tmp_path, name, save, args, kwargs):
    save(tmp_path / name)
    example = read_inputs(PAIR, [str(tmp_path / name)])
    torch.testing.assert_close((example.args, example.kwargs), (args, kwargs))


def test_numpys_default_dtype_becomes_the_models(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    with pytest.warns(UserWarning, match="float64"):
        narrow = read_inputs(SourcedModel(nn.Linear(2, 1)), [str(tmp_path / "a.npy")])
    wide = read_inputs(SourcedModel(nn.Linear(2, 1).double()), [str(tmp_path / "a.npy")])
    assert (narrow.args[0].dtype, wide.args[0].dtype) == (torch.float32, torch.float64)


def test_an_array_file_is_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(ConfigError, match="arrays of numbers"):
        read_inputs(PAIR, [str(tmp_path / "a.npy")])


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGBA", (4, 2), (51, 51, 51, 255)),
        Image.new("L", (4, 2), 51),
        Image.new("L", (4, 2), 51).convert("P"),
        Image.new("I;16", (4, 2), 51 * 257),
    ],
)
def test_any_kind_of_image_gives_rgb_from_zero_to_one(tmp_path, image):
    image.save(tmp_path / "a.png")
    pixels = read_inputs(PAIR, [str(tmp_path / "a.png")]).args[0]
    torch.testing.assert_close(pixels, torch.full((1, 3, 2, 4), 0.2))


def test_a_photograph_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2), "red").save(tmp_path / "a.JPG", exif=exif)
    assert read_inputs(PAIR, [str(tmp_path / "a.JPG")]).args[0].shape == (1, 3, 4, 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "needs an example"),
        (["1x3x"], "not a shape"),
        (["Nx3x8x8"], "not a shape"),
        (["1x0"], "at least 1"),
        (["1x3:flot32"], "Did you mean 'float32'"),
        (["99999x99999x99999"], "too large for memory"),
        (["absent.jpg"], "no input file"),
        (["a sentence"], "no tokenizer"),
        (["2", "maks=2"], "Did you mean 'mask'"),
        (["mask=2"], "missing a required argument: 'x'"),
        (["x=2", "x=2"], "twice"),
    ],
)
def test_a_wrong_input_is_explained(inputs, message):
    with pytest.raises(ConfigError, match=message):
        read_inputs(PAIR, inputs)


def test_a_shape_whose_activations_would_not_fit_is_refused():
    model = SourcedModel(nn.Conv2d(1, 1 << 20, 1))
    with pytest.raises(ConfigError, match="1x1x3000x3000 is too large for memory"):
        read_inputs(model, ["1x1x3000x3000"])
    assert model.module.weight.device.type == "cpu"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text("0129x,:-() int8²", max_size=14))
def test_any_text_is_a_shape_or_not_or_refused_clearly(text):
    try:
        shape = parse_shape(text)
    except ConfigError:
        return
    assert shape is None or (min(shape.sizes) >= 1 and parse_shape(str(shape)).sizes == shape.sizes)
