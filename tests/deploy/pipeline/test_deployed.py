"""An application can't tell its deployed parts from the modules, except where none fits a call."""

import collections
import concurrent.futures
import copy
import dataclasses
import enum
import json
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import mmrewrite
from mmrewrite import ExportError, runtime

Best = collections.namedtuple("Best", "score top")


class Mood(enum.Enum):
    CALM = 1


@dataclasses.dataclass(frozen=True)
class Reading:
    best: Best
    mood: Mood
    shape: torch.Size
    mean: float

    def __post_init__(self):
        object.__setattr__(self, "doubled", self.best.score * 2)


class Memory:
    def __init__(self):
        self.rows, self.count, self.pending = [torch.zeros(1, 3)], 0, True


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, factor=1.0, *, bias=None):
        return self.linear(x) * factor + (0 if bias is None else bias)

    def read(self, x):
        y = self.linear(x)
        return Reading(Best(y.sum(), y.topk(2)), Mood.CALM, y.shape, y.mean().item())

    def remember(self, x, memory, notes):
        x.mul_(2)
        memory.rows[0] = torch.cat([memory.rows[0], self.linear(x)])
        memory.count += 1
        vars(memory).pop("pending", None)
        notes["last"] = x.sum() * memory.count
        return memory

    def fade(self, x, step):
        return x * 0.5**step if step > 3 else x + step


class App:
    def __init__(self):
        self.scaler = Scaler()

    def __call__(self, rows, steps=10):
        x, memory, notes = torch.randn(rows, 3), Memory(), {"last": torch.zeros(())}
        for _ in range(3):
            assert self.scaler.remember(x, memory, notes) is memory
        for step in range(steps):
            x = self.scaler.fade(x, step)
        plain, scaled = self.scaler(x), self.scaler(x=x, factor=2.0)
        return plain, scaled, self.scaler(x, bias=x), vars(memory), notes, self.scaler.read(x)


PARTS = ["scaler", "scaler.read", "scaler.remember", "scaler.fade"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    app, folder = App(), tmp_path_factory.mktemp("pipeline")
    original = copy.deepcopy(app)
    result = mmrewrite.export_pipeline(app, lambda: (app(2), app(4)), work_dir=folder, parts=PARTS)
    nn.init.zeros_(app.scaler.linear.weight)
    return app, original, result


def test_results_have_their_classes_and_arguments_are_changed_in_place(exported):
    app, original, result = exported
    torch.manual_seed(1)
    *expected, wanted = original(7, steps=12)
    torch.manual_seed(1)
    with mmrewrite.deployed(app, result.work_dir, threads=1):
        *found, reading = app(7, steps=12)
    assert_close(found, expected)
    assert found[3].keys() == {"rows", "count"} and type(found[3]["count"]) is int
    assert type(reading) is Reading and type(reading.best) is Best and reading.mood is Mood.CALM
    assert type(reading.best.top) is type(wanted.best.top) and type(reading.shape) is torch.Size
    assert reading.shape == (7, 3) and reading.mean == pytest.approx(wanted.mean, rel=1e-5)
    assert_close((reading.best, reading.doubled), (wanted.best, wanted.doubled))


def test_a_call_gets_the_variant_for_its_constants_or_an_error(exported):
    app, original, result = exported
    x = torch.randn(5, 3)
    with mmrewrite.deployed(app, result.work_dir):
        assert_close(app.scaler(x, 2.0, bias=None), original.scaler(x, 2.0))
        assert_close(app.scaler(x, factor=1.0), original.scaler(x))
        for call, reason in [
            (lambda: app.scaler(x, 3.0), "factor was fixed at 2.0"),
            (lambda: app.scaler(x, 2.0, bias=x), "bias was fixed at None"),
            (lambda: app.scaler(x.double()), "must be torch.float32"),
            (lambda: app.scaler(x[None]), r"has the shape \[1, 5, 3\]"),
            (lambda: app.scaler.fade(x, 1.5), "step must be"),
        ]:
            with pytest.raises(ExportError, match=f"(?s)No variant of the part scaler.*{reason}"):
                call()
    assert not vars(app.scaler).keys() & {"forward", "read", "remember", "fade"}


def test_other_threads_run_on_the_files_too_and_a_gradient_is_an_error(exported):
    app, original, result = exported
    xs = [torch.randn(n, 3, requires_grad=True) for n in range(1, 9)]
    with mmrewrite.deployed(app, result.work_dir), concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(app.scaler, xs)), list(map(original.scaler, xs)))
        with pytest.raises(ExportError, match="no gradient"):
            (app.scaler(xs[0]).mul_(2) + xs[0]).sum().backward()
        with torch.inference_mode():
            assert app(2)[3]["count"] == 3


def test_a_part_runs_without_torch_or_the_classes(exported):
    _, original, result = exported
    x, memory = np.ones((2, 3), "float32"), {"rows": [np.zeros((4, 3), "float32")], "count": 5}
    notes = {"last": np.zeros((), "float32")}
    assert runtime.load(result.work_dir, part="scaler.remember")(x, memory, notes) is memory
    assert (memory["count"], memory["rows"][0].shape, x[0, 0], notes["last"]) == (6, (6, 3), 2, 72)
    code = (
        "import sys, numpy; from mmrewrite.runtime import load;"
        "print(load(sys.argv[1], part='scaler.read')(numpy.ones((3, 3), 'float32')).mean);"
        "assert 'torch' not in sys.modules"
    )
    mean = subprocess.check_output([sys.executable, "-c", code, result.work_dir])
    assert float(mean) == pytest.approx(original.scaler.read(torch.ones(3, 3)).mean, rel=1e-5)


def test_the_report_shows_parts_variants_axes_and_the_comparison(exported):
    report = exported[2].report
    sections = {section.title: section for section in report.sections}
    assert report.status == "passed" and "agree with PyTorch's" in sections["Pipeline"].text[0]
    counts = {
        row["part"]: (row["variants"], row["calls"]) for row in sections["Pipeline"].rows[:-1]
    }
    assert counts == dict(zip(PARTS, [(3, 6), (1, 2), (2, 6), (1, 20)], strict=True))
    assert "factor is 2.0" in [row["for calls in which"] for row in sections["Variants"].rows]
    assert {"variant": "scaler", "axis": "x_axis_0", "of": "x[0]", "why": "recorded at 2, 4"} in (
        sections["Dynamic axes"].rows
    )


@pytest.mark.parametrize(
    ("kind", "message"),
    [("tempfile:_TemporaryFileCloser", "holds a resource"), ("elsewhere:Reading", "no such class")],
)
def test_a_manifest_can_make_only_data_of_classes_that_exist(exported, tmp_path, kind, message):
    app, _, result = exported
    assert tempfile._TemporaryFileCloser
    for file in result.files:
        (tmp_path / file.name).write_bytes(file.read_bytes())
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    next(p for p in manifest["parts"] if p["name"] == "scaler.read")["variant"]["result"][
        "class"
    ] = kind
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with mmrewrite.deployed(app, tmp_path), pytest.raises(ExportError, match=message):
        app.scaler.read(torch.ones(2, 3))
