"""report.json, and report.html in a real browser."""

import json
import shutil

import pytest
import torch

from mmrewrite import FUNCTION_REWRITERS

pytestmark = pytest.mark.usefixtures("no_rules")
MARKUP = "</title><img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def result(deploy):
    @FUNCTION_REWRITERS.register_rewriter("torch.tanh")
    def tanh_from_sigmoid(rewriter, x):
        return 2 * (2 * x).sigmoid() - 1

    model = lambda x: {MARKUP: torch.tanh(x), "best": x.argmax(1)}  # noqa: E731
    return deploy(model, torch.randn(2, 5), dynamic_axes=[{0: "<b>n</b>"}])


def test_the_json(result):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    report = json.loads((result.work_dir / "report.json").read_text(), parse_constant=refuse)
    part = report["parts"][0]
    assert [stage["status"] for stage in report["stages"]] == ["passed"] * len(report["stages"])
    assert report["rules"]["tanh_from_sigmoid"]["calls"] == 1
    assert part["operators"]["Sigmoid"] == 1 and min(part["check"]["latency_ms"].values()) > 0
    assert all(probe["errors"].keys() == {MARKUP, "best"} for probe in part["check"]["probes"])


def test_the_page_draws_the_plot_loads_nothing_and_keeps_names_as_text(result):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    requests, url = [], (result.work_dir / "report.html").as_uri()
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        assert page.title().endswith("on onnxruntime: passed")
        assert page.locator("img, script, b").count() == 0
        assert MARKUP in page.locator(".signature").inner_text()
        assert "tanh_from_sigmoid" in page.locator("body").inner_text()
        dots = page.locator(".plot circle")
        assert dots.count() == 2 * len(result.report.check.probes)
        limit = page.locator(".plot .limit").first.bounding_box()["x"]
        assert all(0 < dot.bounding_box()["x"] < limit for dot in dots.all())
    assert requests == [url]
