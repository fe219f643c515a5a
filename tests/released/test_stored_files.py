"""What release 0.1.0 wrote still opens, and gives the right numbers. record.py made data/."""

import dataclasses
import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mmrewrite
from mmrewrite import runtime
from mmrewrite.graph import GraphError
from mmrewrite.matrix.cells import read_matrix
from mmrewrite.matrix.results import read_results, regressions
from mmrewrite.quantization import restore

DATA = Path(__file__).parent / "data"
# For each work directory: the package that runs it, and a batch and a height that it takes.
WORK_DIRS = {
    "onnxruntime": ("onnxruntime", 7, 10),
    "fp16": ("onnxruntime", 1, 6),
    "tensorrt": ("onnxruntime", 3, 9),
    "openvino": ("openvino", 3, 9),
    "ncnn": ("ncnn", 1, 9),
    "executorch": ("executorch", 3, 9),
    "torchscript": ("torch", 3, 9),
}


@pytest.fixture(scope="module")
def models(tool):
    return tool("stored_models")


@pytest.fixture(params=WORK_DIRS)
def name(request):
    if importlib.util.find_spec(WORK_DIRS[request.param][0]) is None:
        pytest.skip("Its backend is not installed.")
    return request.param


def unpickled(name):
    return torch.load(DATA / name, weights_only=False)


def test_a_work_directory_gives_the_models_results(name, models):
    x, error = models.image(*WORK_DIRS[name][1:]), 5e-3 if name == "fp16" else 1e-5
    expected, options = models.ConvNet()(x), {"trust_code": name == "torchscript"}
    tensors = mmrewrite.load(DATA / name, **options)(x)
    torch.testing.assert_close(tensors, expected, atol=error, rtol=0)
    arrays = runtime.load(DATA / name, **options)(x.numpy())
    np.testing.assert_allclose(arrays["scores"], expected["scores"].detach(), atol=error)


def test_its_range_is_enforced(name, models):
    with pytest.raises(mmrewrite.ExportError, match="18"):
        mmrewrite.load(DATA / name, trust_code=True)(models.image(1, 18))


@pytest.mark.filterwarnings("ignore:Part of the check could not run. engine")
def test_it_can_be_checked_again(name, models):
    report = mmrewrite.check(models.ConvNet(), DATA / name, trust_code=True)
    assert {probe.status for probe in report.check.probes} == {"passed"}


def test_the_check_tells_another_model_from_it(models):
    other = models.ConvNet()
    other.head.bias.data += 0.1
    with pytest.raises(mmrewrite.MismatchError, match="scores"):
        mmrewrite.check(other, DATA / "onnxruntime")


def test_an_input_that_the_model_changes_is_written_back(models):
    total, x = torch.ones(3), models.wave(3)
    doubled = mmrewrite.load(DATA / "in_place")(total, x)[1]
    torch.testing.assert_close((total, doubled), (1 + x, 2 + 2 * x))
    assert mmrewrite.check(models.Accumulator(), DATA / "in_place").status == "passed"


def test_the_parts_of_a_model_join_up(models):
    model, x = models.ConvNet(), models.image(3)
    body, score = (mmrewrite.load(DATA / "parts", part=name) for name in ("body", "score"))
    torch.testing.assert_close(score(body(x)), model(x)["scores"])
    assert mmrewrite.check(model.body, DATA / "parts", part="body").status == "passed"


def test_an_int8_work_directory_matches_its_quantized_model():
    quantized, _, x, expected = unpickled("quantized.pt")[0]
    torch.testing.assert_close(mmrewrite.load(DATA / "int8")(x), expected, atol=0.02, rtol=0)
    assert mmrewrite.check(quantized, DATA / "int8").status == "passed"


@pytest.mark.parametrize(("index", "kind"), [(0, "ConvNet"), (1, "Gram"), (2, "Residual")])
def test_a_quantized_model_opens_from_its_pickle_and_its_checkpoint(index, kind, models):
    quantized, state, x, expected = unpickled("quantized.pt")[index]
    torch.testing.assert_close(quantized(x), expected)
    torch.testing.assert_close(restore(getattr(models, kind)(), state)(x), expected)
    assert "static" in str(quantized.quantization_report)


def test_a_traced_module_runs_and_keeps_its_assumptions(models):
    saved, arguments = unpickled("traced.pt"), models.traceable_arguments(5)
    expected = models.Traceable()(*arguments)
    torch.testing.assert_close(saved["traced"](*arguments), expected)
    added = torch.tanh(arguments[0][:, 4:] * 2)
    torch.testing.assert_close(saved["edited"](*arguments), (expected, added))
    with pytest.raises(GraphError, match=r"stored_models.py:\d+"):
        saved["traced"](*models.traceable_arguments(1))
    with pytest.raises(GraphError, match="scale was 2"):
        saved["traced"](*arguments, scale=3)


def test_a_traced_module_can_still_be_edited_and_exported(models, tmp_path):
    flat, arguments = unpickled("traced.pt")["traced"].flatten(), models.traceable_arguments(3)
    assert "OFFSETS['scores']" in str(flat.graph)
    flat.graph.reset_outputs(flat.graph.get_method_by_type("view").as_unique().outputs[0])
    flat.graph.compile()
    assert mmrewrite.export(flat, arguments, work_dir=tmp_path).report.status == "passed"
    expected = models.Traceable()(*arguments)["scores"]
    torch.testing.assert_close(mmrewrite.load(tmp_path)(*arguments), expected)


def keys_of(value, path=""):
    """The paths in a JSON value, with `*` for an index or for the name of a rule or an operator."""
    items = value.items() if isinstance(value, dict) else ()
    items = [("*", item) for item in value] if isinstance(value, list) else items
    by_name = path.endswith((".rules", ".operators", ".versions"))
    return {path}.union(*(keys_of(item, f"{path}.{'*' if by_name else k}") for k, item in items))


@pytest.mark.filterwarnings("ignore:Part of the check could not run. engine")
@pytest.mark.parametrize(
    ("config", "folder"),
    [("named.py", "onnxruntime"), ("tensorrt.yaml", "tensorrt"), ("parts.json", "parts")],
)
def test_a_config_replaces_its_work_directory_with_one_like_it(config, folder, models, tmp_path):
    out = shutil.copytree(DATA / folder, tmp_path / "out")
    options = {"dynamic_axes": [{0: mmrewrite.Axis("batch", max=4)}]} if folder == "parts" else {}
    cfg = DATA / "configs" / config
    mmrewrite.export(models.ConvNet(), (models.image(),), work_dir=out, cfg=cfg, **options)
    old, new = (json.loads((each / "manifest.json").read_bytes()) for each in (DATA / folder, out))
    assert new["files"] == old["files"]
    for before, after in zip(old["parts"], new["parts"], strict=True):
        assert before["signature"].items() <= after["signature"].items()
    if folder == "onnxruntime":  # what reads a report finds all that it did
        old, new = (json.loads((at / "report.json").read_bytes()) for at in (DATA / folder, out))
        assert keys_of(old) - keys_of(new) == set()


def test_matrix_results_are_a_baseline_for_their_matrix(tmp_path):
    baseline = read_results(DATA / "results.json")
    cells = read_matrix(DATA / "configs/matrix.yaml", tmp_path)
    assert [f"{c.model} on {c.backend} {c.precision}" for c in cells] == list(baseline)
    assert [result.status for result in baseline.values()] == ["passed", "skipped", "refused"]
    crashed = [dataclasses.replace(result, status="crashed") for result in baseline.values()]
    assert regressions(crashed, baseline) == {"conv on torchscript fp32": "passed"}
