"""Which parts a scenario has, which of their calls are kept, and which axes those show to vary."""

import copy
import random
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import ConfigError, ExportError
from mmrewrite.capture.inputs import Inputs
from mmrewrite.config import parse_config
from mmrewrite.deploy.pipeline.parts import intercepting, modules_in, site_of
from mmrewrite.deploy.pipeline.recording import Recorder
from mmrewrite.deploy.pipeline.sampling import Calls
from mmrewrite.deploy.pipeline.variants import variants_of


def variants(function, *calls, axes=None):
    """Return the variants of a function that is called with each tuple of arguments."""
    site = site_of(app := SimpleNamespace(part=function), "part")
    recorder = Recorder([site], False, lambda path: 2)
    recorder.record(lambda: [app.part(*call) for call in calls])
    return variants_of(site, recorder.calls[site], parse_config(None), axes, set())


def axes_of(variant):
    found = variant.request.dynamic_axes.items()
    return {name: {dim: axis.name for dim, axis in own.items()} for name, own in found}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        self.heads = {"left": nn.Linear(2, 1), "right": nn.Linear(2, 1)}

    def forward(self, text):
        return self.heads["left"](self.encoder(torch.ones(len(text), 2)))


def test_the_default_parts_are_the_outermost_modules_that_get_a_tensor(tmp_path):
    app = SimpleNamespace(stages=[Translator()])
    result = mmrewrite.export_pipeline(app, lambda: app.stages[0]("text"), work_dir=tmp_path)
    assert [part.name for part in result.report.parts] == [
        "stages.0.encoder",
        "stages.0.heads.left",
    ]
    assert not any("forward" in vars(module) for module in modules_in(app).values())
    assert app.stages[0].training
    with pytest.raises(ExportError, match=r"Did you mean 'stages\.0\.encoder'"):
        mmrewrite.load(tmp_path, part="stages.0.encodr")
    with (
        pytest.raises(ExportError, match="another application"),
        mmrewrite.deployed(app.stages[0], tmp_path),
    ):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parts": ["encodr"]}, "no part 'encodr'. Did you mean 'encoder'"),
        ({"parts": ["heads.lft"]}, "Did you mean 'heads.left'"),
        ({"parts": ["heads.right"]}, "never called the part 'heads.right'.*'heads.left'"),
        ({"parts": ["encoder", "encoder.0"]}, "called only from the part encoder"),
        ({"parts": ["encoder", "encoder.forward"]}, "are one"),
        ({"parts": ["training"]}, "is a bool, not a module or a method"),
        ({"parts": []}, "parts is empty"),
        ({"dynamic_axes": {"encodr": {}}}, "not a part. Did you mean 'encoder'"),
        ({"dynamic_axes": {"encoder": {"inpt": {0: "n"}}}}, "not an input. Did you mean 'input'"),
        ({"cfg": {"pipeline_config": {"precision": {"heads.right": "fp16"}}}}, "not a part"),
        ({"cfg": {"pipeline_config": {"precision": {"encoder": "fp7"}}}}, "no precision 'fp7'"),
        ({"cfg": {"pipeline_config": {"prts": ["encoder"]}}}, "Did you mean 'parts'"),
        ({"cfg": {"onnx_config": {"input_names": ["x"]}}}, "is for one model"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(tmp_path, options, message):
    app = Translator()
    with pytest.raises(ConfigError, match=message):
        mmrewrite.export_pipeline(app, lambda: app("text"), work_dir=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists() and "forward" not in vars(app.encoder)


def test_a_scenario_must_be_a_function_that_calls_the_application(tmp_path):
    app = Translator()
    with pytest.raises(ConfigError, match="lambda"):
        mmrewrite.export_pipeline(app, app("text"), work_dir=tmp_path)
    with pytest.raises(ExportError, match="called none"):
        mmrewrite.export_pipeline(app, lambda: Translator()("text"), work_dir=tmp_path)
    with pytest.raises(TypeError, match="len"):
        mmrewrite.export_pipeline(app, lambda: app(3), work_dir=tmp_path)
    assert "forward" not in vars(app)


@pytest.mark.parametrize("seed", range(20))
def test_a_small_sample_shows_every_size_that_varied_or_differed(seed):
    chooser, calls, shapes = random.Random(seed), Calls("part", lambda x, y: x, 2), []
    for _ in range(300):
        n = chooser.randint(2, 9)
        shapes.append(
            [chooser.choice([1, 7]) if chooser.random() < 0.003 else k for k in (n, n, 3, 3)]
        )
        calls.add(Inputs((torch.empty(shapes[-1][:2]), torch.empty(shapes[-1][2:]))))
    (group,) = calls.groups.values()

    def pattern(rows):
        columns = list(zip(*rows, strict=True))
        return [(columns.index(column), len(set(column)) > 1) for column in columns]

    assert pattern([call.sizes for call in group.sample.calls]) == pattern(shapes)
    assert group.sample.count == 300 and len(group.sample.calls) <= 9


def test_sizes_that_were_equal_are_one_axis_only_if_the_model_needs_that():
    def square(n):
        return torch.randn(n, 1, 4 * n, 4 * n), torch.randn(n, 1, 4 * n, 4 * n)

    (blend,) = variants(lambda a, b: a * b, square(2), square(3))
    assert axes_of(blend)["a"] == axes_of(blend)["b"] == {n: f"a_axis_{n}" for n in (0, 2, 3)}
    pairs = [(torch.randn(n, 8), torch.randn(n, 8)) for n in (2, 3)]
    (scores,) = variants(lambda q, k: q @ k.T, *pairs)
    assert axes_of(scores) == {"q": {0: "q_axis_0"}, "k": {0: "k_axis_0"}}
    (masked,) = variants(lambda x, mask: x[: len(mask)] * mask[: len(x)], *pairs)
    assert axes_of(masked) == {"x": {0: "x_axis_0"}, "mask": {0: "x_axis_0"}}


def test_declared_axes_add_to_those_that_varied_and_rename_them():
    calls = [(torch.randn(1, n), torch.randn(1, n)) for n in (1, 4)]
    declared = {"a": {0: "batch", 1: mmrewrite.Axis("length", max=9)}}
    (found,) = variants(lambda a, b: a + b, *calls, axes=declared)
    assert axes_of(found) == {"a": {0: "batch", 1: "length"}, "b": {1: "length"}}
    assert found.reasons == {"batch": "named in dynamic_axes", "length": "recorded at 1, 4"}
    assert found.request.example.args[0].shape == (1, 4)


def test_calls_that_no_file_can_stand_for_are_refused_with_the_reason():
    x = torch.ones(2)
    with pytest.raises(ExportError, match="more than 16 variants, as they differ in text"):
        variants(lambda x, text: x * len(text), *[(x, "a" * n) for n in range(99)])
    with pytest.raises(ExportError, match="argument act is a function"):
        variants(lambda x, act: act(x), (x, lambda x: -x))
    with pytest.raises(ExportError, match="returns a lock"):
        variants(lambda x: (x, threading.Lock()), (x,))
    with pytest.raises(ExportError, match="structure of its result"):
        variants(lambda x: list(x), (x,), (torch.ones(3),))
    with pytest.raises(ExportError, match="changes seen, a set, in place"):
        variants(lambda x, seen: seen.add(1) or x, (x, set()))


class Slotted:
    __slots__ = ()

    def __call__(self, x):
        return x + 1


@pytest.mark.parametrize("app", [nn.ReLU(), Slotted()])
def test_swaps_may_end_in_any_order_and_a_copy_is_not_swapped(app):
    kind, site, x = type(app), site_of(app, "forward"), torch.ones(1)
    expected = app(x)
    first, second = (intercepting(site, lambda *call, n=n: n) for n in ("first", "second"))
    first.__enter__(), second.__enter__()
    assert app(x) == "second" and isinstance(app, kind) and copy.deepcopy(app)(x) == expected
    first.__exit__(None, None, None)
    assert app(x) == "second"
    second.__exit__(None, None, None)
    assert app(x) == expected and type(app) is kind
