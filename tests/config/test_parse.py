import enum
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmrewrite import ConfigError, RewriteError
from mmrewrite.backends import base
from mmrewrite.config import ShapeRange, parse_config
from mmrewrite.config.documents import literal
from mmrewrite.core.catalog import BACKENDS


@pytest.fixture
def tuned(monkeypatch):
    class Tuned(base.Backend):
        setting_names = ("threads", "max_workspace_size")
        build = open = None

    monkeypatch.setitem(BACKENDS, "tuned", base.BackendEntry("tuned", "onnx", Tuned))


def test_no_config_means_the_default_backend():
    config = parse_config(None)
    assert (config.backend, config.build.stem, config.ir.dynamic_axes) == (
        "onnxruntime",
        "end2end",
        None,
    )


def test_rules_get_the_users_own_object():
    cfg = {"my_rule_config": {"k": 3}, "ncnn_config": {}}
    assert parse_config(cfg, "ncnn").raw is cfg


def test_rules_see_keys_that_are_set_later_and_the_users_object_is_kept():
    cfg = {"ir_config": {"save_file": "m.v2.onnx"}}
    config = parse_config(cfg).with_ir(dynamic_axes={"x": {0: "n"}})
    assert config.raw["ir_config"]["dynamic_axes"] == config.ir.dynamic_axes == {"x": {0: "n"}}
    assert (config.ir.stem, cfg) == ("m.v2", {"ir_config": {"save_file": "m.v2.onnx"}})


def test_keys_that_no_step_acts_on_may_hold_anything():
    config = parse_config({"model": {"type": "ResNet"}, "calib_config": {"theirs": 1}})
    assert config.model_spec(model="timm:resnet18").model == "timm:resnet18"
    with pytest.raises(ConfigError, match=r"^model must be a name"):
        config.model_spec()


def test_the_runtime_does_not_import_pydantic():
    code = "import sys, mmrewrite.runtime; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"x": {0: "n"}}, {"x": {0: "n"}}),
        ({"x": {"0": "n", "-1": "w"}}, {"x": {0: "n", -1: "w"}}),
        ([{0: "n"}, {0: "n"}], {"x": {0: "n"}, "y": {0: "n"}}),
        ([None, {1: "k"}], {"y": {1: "k"}}),
        ({"x": [0, 2]}, {"x": {0: "x_axis_0", 2: "x_axis_2"}}),
        ({"x": {2: {"name": "h", "min": "32"}}}, {"x": {2: {"name": "h", "min": 32}}}),
    ],
)
def test_every_form_of_dynamic_axes_becomes_a_dict_by_name(written, expected):
    ir = {"input_names": ["x"], "output_names": "y", "dynamic_axes": written}
    assert parse_config({"onnx_config": ir}).ir.dynamic_axes == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ({"precision": "INT8"}, "int8"),
        ({"common_config": {"fp16_mode": True}}, "fp16"),
        ({"common_config": {"fp16_mode": "false"}}, "fp32"),
        ({"common_config": {"fp16_mode": True, "int8_mode": True}}, "int8"),
        ({"common_config": {"precision": "fp16"}}, "fp16"),
    ],
)
def test_precision(tuned, written, expected):
    assert parse_config({"backend_config": written}, "tuned").build.precision == expected


def test_a_backend_gets_its_settings_and_mmdeploys_others_are_named(tuned):
    written = {"threads": 2, "use_vulkan": True, "common_config": {"max_workspace_size": 1 << 30}}
    config = parse_config({"backend_config": written, "opset_version": 11}, "tuned")
    assert config.build.settings == {"threads": 2, "max_workspace_size": 1 << 30}
    assert ["opset_version" in config.ignored[0], "use_vulkan" in config.ignored[1]] == [True, True]


def test_shape_ranges(tuned):
    shapes = {"x": {"min_shape": [1, 3], "opt_shape": "2x3", "max_shape": (8, 3)}}
    inputs = [{"input_shapes": shapes, "opt_shapes": {"y": [4]}}]
    ranges = parse_config({"backend_config": {"model_inputs": inputs}}, "tuned").ranges
    assert ranges == {"x": ShapeRange((1, 3), (2, 3), (8, 3)), "y": ShapeRange(opt=(4,))}


def ranged(**bounds):
    return {"backend_config": {"type": "tuned", "model_inputs": [{"input_shapes": {"x": bounds}}]}}


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ({"onnx_confg": {}}, "Did you mean 'onnx_config'"),
        ({"backend-config": {}}, "Did you mean 'backend_config'"),
        ({"onnx_config": {"opset": 17}}, "opset"),
        ({"onnx_config": {"dynamic_axis": {}}}, "Did you mean 'dynamic_axes'"),
        ({"onnx_config": {"opset_version": "new"}}, "whole number"),
        ({"onnx_config": {"opset_version": True}}, "whole number"),
        ({"onnx_config": {"opset_version": float("nan")}}, "must be a finite number"),
        ({"onnx_config": {"opset_version": enum.Enum("Opset", {"A": "a"}).A}}, "whole number"),
        ({"ir_config": {"input_shape": [8, 0]}}, r"^ir_config.input_shape\[1\] must be at least 1"),
        ({"onnx_config": {"input_names": {"a", "b"}}}, "input_names must be a list"),
        ({"onnx_config": {"dynamic_axes": {"x": {"first": "n"}}}}, "key .*first must be a whole"),
        ({"onnx_config": {"dynamic_axes": {"x": {0: {"max": 3}}}}}, r"x\[0\].name is missing"),
        ({"onnx_config": {"input_shape": [1, 3, 8, 8]}}, "width, height"),
        ({"onnx_config": {"input_names": ["a"], "output_names": ["a"]}}, "two inputs or outputs"),
        ({"onnx_config": {"dynamic_axes": [{0: "n"}]}}, "Name them all"),
        ({"onnx_config": {"dynamic_axes": {"x": {0: {"name": "n", "maxx": 3}}}}}, "'max'"),
        ({"backend_config": {"type": "onnxruntim"}}, "Did you mean 'onnxruntime'"),
        ({"backend_config": {"type": "rknn"}}, "no backend 'rknn'"),
        ({"backend_config": {"type": "tuned", "thread": 1}}, "Did you mean 'threads'"),
        ({"rewrite_config": {"disabled": []}}, "Did you mean 'disable'"),
        ({"custom_imports": {"imports": ["no_such_module"]}}, "no_such_module"),
        (ranged(min_shape=[4], max_shape=[2]), "min_shape .4. and max_shape .2."),
        (ranged(min_shape=[1], opt_shape=[1, 1]), "same number of axes"),
        (ranged(min_shap=[1]), "Did you mean 'min_shape'"),
    ],
)
def test_a_mistake_is_named(tuned, cfg, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(cfg)


@pytest.mark.parametrize("name", ["../a.onnx", "/tmp/a.onnx", "..", "C:a.onnx", "a\\b.onnx", "a/b"])
def test_save_file_stays_in_the_work_directory(name):
    with pytest.raises(ConfigError, match="inside the work directory"):
        parse_config({"onnx_config": {"save_file": name}})


@pytest.mark.parametrize(
    ("name", "stem"), [("m.onnx", "m"), ("./m.v2.onnx", "m.v2"), ("m", "m"), ("m-1.5", "m-1.5")]
)
def test_save_file_gives_the_stem(name, stem):
    assert parse_config({"ir_config": {"save_file": name}}).build.stem == stem


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("17", 17),
        ("true", True),
        ("None", None),
        ("fp16", "fp16"),
        ("a,b", ["a", "b"]),
        ("[*_rule,b]", ["*_rule", "b"]),
        ("{x: {0: batch}}", {"x": {0: "batch"}}),
        ("(224, 320)", (224, 320)),
    ],
)
def test_values_on_the_command_line(written, value):
    assert literal(written) == value


KEYS = st.sampled_from(
    """onnx_config ir_config backend_config rewrite_config partition_config calib_config type
    opset_version save_file input_names output_names dynamic_axes input_shape optimize precision
    common_config fp16_mode model_inputs input_shapes opt_shapes min_shape max_shape name min max
    disable strict x 0""".split()  # noqa: SIM905
)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | KEYS
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FULL = {
    "onnx_config": {
        "type": "onnx",
        "opset_version": 18,
        "save_file": "a.onnx",
        "input_names": ["x"],
        "input_shape": [4, 4],
        "dynamic_axes": {"x": {"0": {"name": "n", "min": 1, "max": 4}}},
    },
    "backend_config": {
        "type": "onnxruntime",
        "common_config": {"fp16_mode": False},
        "model_inputs": [{"input_shapes": {"x": {"min_shape": [1]}}, "opt_shapes": [[2]]}],
    },
    "rewrite_config": {"disable": ["a"], "strict": False},
    "partition_config": {"apply_marks": False},
}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data())
def test_any_value_anywhere_is_accepted_or_refused_clearly(data):
    holder = cfg = json.loads(json.dumps(FULL))
    while True:
        key = data.draw(st.sampled_from([*holder] if isinstance(holder, dict) else [0]))
        if not isinstance(holder[key], (dict, list)) or not data.draw(st.integers(0, 3)):
            break
        holder = holder[key]
    holder[key] = data.draw(TREES)
    try:
        assert parse_config(cfg).backend in BACKENDS
    except RewriteError as error:
        assert "\n" not in str(error)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("[]{}(),:*&!-'\" a01\\\0", max_size=12))
def test_any_command_line_value_is_read(written):
    assert literal(written) == literal(f" {written} ")
