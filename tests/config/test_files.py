import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmrewrite import ConfigError
from mmrewrite.config import parse_config, read_config
from mmrewrite.config.files import builtin_configs
from mmrewrite.core.catalog import BACKENDS

SAME = {
    "a.py": "_base_ = [\n  'ncnn',\n]\nir_config = dict(dynamic_axes={'é': {0: 'n'}})\n",
    "a.yaml": "_base_: ncnn\nir_config:\n  dynamic_axes: {é: {0: n}}\n",
    "a.JSON": '{"_base_": ["ncnn"], // why\n"ir_config": {"dynamic_axes": {"é": {"0": "n"},}}}',
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder / next(iter(files))


@pytest.mark.parametrize("name", builtin_configs())
def test_a_builtin_config_is_for_the_backend_of_its_name(name):
    backend = name.removesuffix("-web")
    assert backend in BACKENDS
    assert parse_config(name).backend == backend


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, name, encoding):
    (tmp_path / name).write_text(SAME[name], encoding=encoding, newline="\r\n")
    config = parse_config(tmp_path / name)
    assert (config.backend, config.ir.dynamic_axes) == ("ncnn", {"é": {0: "n"}})


def test_a_file_in_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "a.yaml").write_text("# padding\n" * 2000 + "name: é", encoding="cp1252")
    with pytest.raises(ConfigError, match="line 2001, is not UTF-8"):
        parse_config(tmp_path / "a.yaml")


def test_yaml_pasted_from_a_web_page(tmp_path):
    pasted = SAME["a.yaml"].replace("\n  ", "\n\xa0\xa0").replace(": ncnn", ":\xa0ncnn")
    config = parse_config(write(tmp_path, {"a.yaml": pasted}))
    assert (config.backend, config.ir.dynamic_axes) == ("ncnn", {"é": {0: "n"}})


def test_mmengines_inheritance_works_across_formats(tmp_path):
    files = {
        "top.yaml": "_base_: sub/mid.py\nonnx_config: {opset_version: {{_base_.newest}} }",
        "sub/mid.py": "_base_ = '../low.json'\nnewest = _base_.old + 2\nat = '{{ fileDirname }}'",
        "low.json": '{"old": 17, "onnx_config": {"save_file": "low.onnx"}}',
    }
    config = parse_config(write(tmp_path, files))
    assert (config.ir.opset_version, config.build.stem) == (19, "low")
    assert config.raw.at == (tmp_path / "sub").as_posix()


def test_options_override_the_file(tmp_path):
    path = write(tmp_path, {"a.py": "a = dict(b=[dict(c=1)], d={0: 'x'})"})
    cfg = read_config(path, {"a.b.0.c": 2, "a.d.0": "y", "e.f": 3})
    assert cfg.to_dict() == {"a": {"b": [{"c": 2}], "d": {0: "y"}}, "e": {"f": 3}}


def test_custom_imports_are_found_beside_the_config(tmp_path):
    files = {
        "a.yaml": "custom_imports: {imports: [beside_the_config]}",
        "beside_the_config.py": "open(__file__ + '.ran', 'w').close()",
    }
    parse_config(write(tmp_path, files))
    assert (tmp_path / "beside_the_config.py.ran").exists()


LAUGHS = "k0: &k0 [1, 1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.py": "_base_ = 'b.yaml'", "b.yaml": "_base_: a.py"}, "a.py -> b.yaml -> a.py"),
        ({"a.py": "_base_ = ['onnxruntim']"}, "Did you mean 'onnxruntime'"),
        ({"a.py": "x = 1\ny = (\n"}, "a.py, line 2"),
        ({"a.py": "_base_ = [\n'ncnn']\n\ny = undefined\n"}, "a.py, line 4: NameError"),
        ({"a.yaml": "a: 1\n\tb: 2"}, "a.yaml, line 2.*indent with spaces"),
        ({"a.yaml": "a: 1\na: 2"}, "line 2, gives 'a' again"),
        ({"a.yaml": "a: !!python/object/apply:os.getcwd []"}, "not plain YAML"),
        ({"a.yaml": "- 1"}, "top level"),
        ({"a.yaml": LAUGHS}, "aliases"),
        ({"a.py": ""}, "is empty"),
        ({"a.json": ""}, "is empty"),
        ({"a.json": '{"a": 1, "a": 2}'}, "twice"),
        (
            {"a.json": '{"é": "ééé", // fine\n"b": 1\n"c": 2\n}'},
            "a.json, line 3, is not JSON.*comma",
        ),
        ({"a.json": "[" * 100_000}, "can't be parsed"),
        ({"a.toml": ""}, "not a config"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        parse_config(write(tmp_path, files))


@settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(["a.yaml", "a.JSON"]), st.integers(0, 80), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_clearly(tmp_path, name, place, damage):
    clean = SAME[name].encode()
    (tmp_path / name).write_bytes(clean[:place] + damage + clean[place + 1 :])
    try:
        assert parse_config(tmp_path / name).backend in BACKENDS
    except ConfigError as error:
        assert str(error)
