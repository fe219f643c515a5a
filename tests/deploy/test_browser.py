"""The check in ONNX Runtime Web, and the example page. They need `npm ci` in examples/browser."""

import contextlib
import functools
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch import nn

import mmrewrite
from mmrewrite.backends import onnx_files
from mmrewrite.cli.main import main
from mmrewrite.errors import ConfigError
from mmrewrite.runtime import load_task
from mmrewrite.runtime.manifest import read_manifest
from mmrewrite.runtime.sessions import onnxruntime_web

EXAMPLE = Path(__file__).parents[2] / "examples" / "browser"
MARKUP = "<img src=x><b>cat</b>"


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setenv("NODE_PATH", str(EXAMPLE / "node_modules"))
    if reason := onnxruntime_web.why_unavailable():
        pytest.skip(reason)
    return onnxruntime_web.find_package()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 32)

    def forward(self, ids, keep, scale):
        rows = self.table(ids)[keep]
        return rows.double().cos() * scale, rows.half(), ids.sum(), ~keep


def export_mixed(folder, **options):
    args = torch.tensor([1, 7, 49]), torch.tensor([True, False, True]), torch.tensor(2.0).half()
    return args, mmrewrite.export(Mixed(), args, work_dir=folder, cfg="onnxruntime-web", **options)


def test_the_check_runs_a_file_and_its_external_data_in_webassembly(web, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 0)
    args, result = export_mixed(tmp_path, dynamic_axes=[{0: "n"}, {0: "n"}, None])
    manifest = read_manifest(tmp_path)
    assert manifest.parts[0].files == ["end2end.onnx", "end2end.onnx.data"]
    assert (result.report.status, manifest.runtime) == ("passed", f"onnxruntime-web {web.version}")
    assert web.version.startswith(manifest.runtime_version)
    monkeypatch.setenv("PATH", "")  # `load` needs no Node
    assert mmrewrite.load(tmp_path)(*args)[2] == 57


@pytest.mark.slow
def test_a_file_that_is_wrong_only_in_webassembly_is_refused(web, tmp_path, monkeypatch):
    wrong = tmp_path / "node_modules" / "onnxruntime-web"
    wrong.mkdir(parents=True)
    (wrong / "package.json").write_text(
        '{"name": "onnxruntime-web", "version": "1.30.0", "exports": "./index.js"}'
    )
    (wrong / "index.js").write_text(
        "module.exports = {env: {wasm: {}}, Tensor: function (type, data, dims) "
        "{ return {type, data, dims}; }, InferenceSession: {create: () => "
        "({inputNames: ['x'], outputNames: ['x'], run: (feeds) => feeds})}};"
    )
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mmrewrite.MismatchError):
        mmrewrite.export(lambda x: -x, (torch.ones(3),), work_dir="out", cfg="onnxruntime-web")
    mmrewrite.export(lambda x: -x, (torch.ones(3),), work_dir="out", check=False)
    with pytest.raises(mmrewrite.MismatchError):
        mmrewrite.check(lambda x: -x, "out", cfg="onnxruntime-web")


@pytest.mark.slow
def test_a_session_outlives_an_error_and_a_crash(web, tmp_path):
    args, _ = export_mixed(tmp_path, check=False)
    ids, *rest = (tensor.numpy() for tensor in args)
    before = set(psutil.Process().children())
    session = onnxruntime_web.WebSession(tmp_path, ["end2end.onnx"], {})
    with pytest.raises(RuntimeError, match="out of data bounds"):
        session([ids + 100, *rest])
    assert session([ids, *rest])[2] == 57
    (node,) = set(psutil.Process().children()) - before
    node.kill()
    with pytest.raises(RuntimeError, match="ended without an answer"):
        session([ids, *rest])
    assert session([ids, *rest])[2] == 57


@pytest.mark.parametrize("absent", ["Node.js", "the package onnxruntime-web"])
def test_what_is_not_installed_is_named(tmp_path, monkeypatch, absent):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NODE_PATH", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None if absent == "Node.js" else name)
    with pytest.raises(ConfigError, match=f"needs {absent}.*npm install onnxruntime-web"):
        export_mixed(tmp_path)


def test_the_browser_has_no_providers(tmp_path):
    cfg = {"backend_config": {"web": True, "providers": "CPUExecutionProvider"}}
    with pytest.raises(ConfigError, match=r"takes no backend_config\.providers"):
        mmrewrite.export(nn.ReLU(), (torch.ones(1),), work_dir=tmp_path, cfg=cfg)


@contextlib.contextmanager
def example_page(site):
    """Serve the example beside the folders in `site`. Yields a page, and the server's address."""
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    for file in (file for file in EXAMPLE.iterdir() if file.name != "out"):
        (site / file.name).symlink_to(file)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        requests, address = [], f"http://127.0.0.1:{server.server_port}/"
        try:
            with playwright.sync_playwright() as driver:
                page = driver.chromium.launch(executable_path=chromium).new_page()
                page.set_default_timeout(180_000)
                page.on("request", lambda request: requests.append(request.url))
                yield page, address
        finally:
            server.shutdown()
    assert [url for url in requests if not url.startswith(address)] == []


def rows_for(page, photo):
    page.locator("#photo:enabled, #status.error").wait_for()
    assert page.locator("#status").inner_text().startswith("Ready")
    page.set_input_files("#photo", photo)
    page.locator("#status", has_text=" ms.").or_(page.locator("#status.error")).wait_for()
    return [row.locator("td").all_inner_texts() for row in page.locator("tr").all()]


def classifier(folder, transformers):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, num_labels=3, initializer_range=0.5, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    names = ["onnx_config.input_names=['image']", "onnx_config.output_names=['y']"]
    return [f"--model=hf:{folder}", "--cfg-options", *names]


def detector(folder, transformers):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YolosConfig(
        image_size=[32, 32], num_detection_tokens=8, num_labels=3, initializer_range=0.5, **sizes
    )
    transformers.YolosForObjectDetection(config).save_pretrained(folder)
    size = {"shortest_edge": 48, "longest_edge": 80}
    transformers.YolosImageProcessor(size=size).save_pretrained(folder)
    return [f"--model=hf:{folder}"]


@pytest.mark.parametrize("model", [classifier, pytest.param(detector, marks=pytest.mark.slow)])
def test_the_page_gives_the_answer_of_the_python_runtime(web, tmp_path, monkeypatch, model):
    torch.manual_seed(0)
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 4096)
    options = model(tmp_path / "model", pytest.importorskip("transformers"))
    (tmp_path / "labels.txt").write_text(f"{MARKUP}\nbee\ncow\n")
    options += ["--task=auto", f"--labels={tmp_path / 'labels.txt'}", "--no-check"]
    assert main(["deploy", "onnxruntime-web", f"--work-dir={tmp_path / 'out'}", *options]) == 0
    coarse = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    Image.fromarray(coarse).resize((131, 90)).save(photo := tmp_path / "photo.png")
    expected = load_task(tmp_path / "out")(str(photo))

    with example_page(tmp_path) as (page, address):
        page.goto(address)
        rows = rows_for(page, photo)
        assert expected and [row[1] for row in rows] == [each["label"] for each in expected]
        for (score, _, *box), each in zip(rows, expected, strict=True):
            assert float(score) == pytest.approx(each["score"], abs=1e-3)
            corners = [int(number) for text in box for number in text.split(",")]
            assert corners == pytest.approx(each.get("box", []), abs=0.51)
        assert page.locator("img, b").count() == 0
        page.set_input_files("#photo", tmp_path / "labels.txt")
        assert page.locator("#status.error").inner_text().startswith("labels.txt: ")
        page.goto(f"{address}?work_dir=absent")
        assert "/absent/task.json can't be read" in page.locator("#status.error").inner_text()
