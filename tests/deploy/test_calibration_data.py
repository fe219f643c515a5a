"""Each form of `calib_config.data` becomes calls like the example's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from mmrewrite.config import parse_config
from mmrewrite.deploy import calibration_data
from mmrewrite.deploy.calibration_data import read_samples
from mmrewrite.deploy.sources import Example, SourcedModel
from mmrewrite.quantization import CalibrationError
from mmrewrite.quantization.samples import Sample


class Pair(nn.Module):
    def forward(self, x, mask=None, scale=1):
        return x * scale


def read(data, *args, model=None, preprocess=None, limit=None, **kwargs):
    example = Sample(args, kwargs, "the example")
    return list(read_samples(data, preprocess, limit, model or Pair(), example, parse_config(None)))


def test_a_folder_of_images_as_people_have_it(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (40, 30), "red").save(tmp_path / "cats" / "a.JPG")
    Image.new("L", (9, 50)).save(tmp_path / "b.png")
    for name in ("._b.png", "labels.txt"):
        (tmp_path / name).write_text("not an image")
    given = (tmp_path, torch.ones(1, 3, 8, 12))
    samples = read(*given, model=nn.Conv2d(3, 2, 1))
    assert [sample.args[0].shape for sample in samples] == [(1, 3, 8, 12)] * 2
    (tmp_path / "c.png").write_text("not an image")
    with pytest.raises(CalibrationError, match=r"sample .*c\.png"):
        read(*given, model=nn.Conv2d(3, 2, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_of_text(encoding, tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes("café\r\n\r\nno\r\n".encode(encoding))
    example = torch.ones(1, 3, dtype=torch.long)
    samples = read(path, example, preprocess=lambda line: torch.tensor([[*map(ord, line)]]))
    assert [sample.args[0].shape[1] for sample in samples] == [4, 2]
    assert "line 3" in samples[1].name
    with pytest.raises(CalibrationError, match=r"line 1 .*tokenizer is unknown"):
        read(path, example)


@pytest.mark.parametrize("shape", [(6, 4), (6, 1, 4)])
def test_arrays_are_split_along_their_first_axis(shape, tmp_path):
    array = np.arange(24.0).reshape(shape)
    np.save(tmp_path / "x.npy", array)
    for data in (array, torch.tensor(array).float(), str(tmp_path / "x.npy")):
        rows = [sample.args[0] for sample in read(data, torch.ones(1, 4), limit=3)]
        assert [row.shape for row in rows] == [(1, 4)] * 3
        assert [row[0, 0].item() for row in rows] == [0, 8, 16]
        assert rows[0].dtype == torch.float32


def test_named_arrays_take_the_examples_form_and_constants(tmp_path):
    np.savez(tmp_path / "x.npz", mask=np.ones((2, 4), bool), x=np.zeros((2, 4), "f"))
    first, _ = read(tmp_path / "x.npz", torch.ones(1, 4), mask=torch.ones(1, 4) > 0, scale=3)
    assert first.args[0].dtype == torch.float32
    assert (first.kwargs["scale"], first.kwargs["mask"].shape) == (3, (1, 4))


def test_an_endless_iterable_stops_at_the_limit():
    assert len(read(iter(lambda: (torch.ones(1, 4),), None), torch.ones(1, 4), limit=5)) == 5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("nowhere", "doesn't exist"),
        (7, "must be a path"),
        (np.zeros((0, 4)), "is empty"),
        (np.array([[1.0] * 4, [np.nan] * 4]), "sample 1 of calib_config.data.*NaN"),
        ([torch.ones(4)], r"sample 0.*in the example it is float32 of shape \[1, 4\]"),
        ({"x": np.zeros((2, 4)), "mask": np.zeros((3, 4))}, "same number of samples"),
    ],
)
def test_data_that_cannot_be_used(data, message):
    with pytest.raises(CalibrationError, match=message):
        read(data, torch.ones(1, 4))


def test_an_empty_folder(tmp_path):
    with pytest.raises(CalibrationError, match="holds no images"):
        read(tmp_path, torch.ones(1, 4))


def test_a_long_line_is_cut_to_the_models_positions(monkeypatch):
    def tokenize(texts):
        return Example((torch.ones(1, len(texts[0].split()) + 2, dtype=torch.long),))

    model = Pair()
    model.config = SimpleNamespace(max_position_embeddings=32)
    monkeypatch.setattr(calibration_data, "describe", lambda m: SourcedModel(m, None, tokenize))
    short, long = read(["a film", "dull " * 900], torch.ones(1, 3, dtype=torch.long), model=model)
    assert short.args[0].shape == (1, 4)
    assert 25 < long.args[0].shape[1] <= 30
