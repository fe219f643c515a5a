"""`portable` and `runtime_version` keep an ONNX file to what other runtimes can open."""

import math
from dataclasses import replace

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.cli.main import main
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.onnx.portability import lowest_ir_version, missing_in
from mmrewrite.onnx.releases import Limits, releases
from mmrewrite.runtime.manifest import read_manifest, write_manifest

AXES = {0: "batch", 2: "height", 3: "width"}


class Attention(nn.Module):
    def forward(self, x):
        heads = (each.unflatten(2, (2, 8)).transpose(1, 2) for each in (x, x + 1, x * 2))
        return nn.functional.scaled_dot_product_attention(*heads)


class Deformable(nn.Module):
    def __init__(self, is_plain=False):
        from torchvision.ops import DeformConv2d

        super().__init__()
        window = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        self.is_plain, self.taps = is_plain, 6 if is_plain else 12
        self.shifts = nn.Conv2d(4, 3 * self.taps, (2, 3), **window)
        self.conv = DeformConv2d(4, 6, (2, 3), groups=2 - is_plain, bias=not is_plain, **window)

    def forward(self, x):
        offset, mask = self.shifts(x).split([2 * self.taps, self.taps], 1)
        return self.conv(x, 3 * offset, None if self.is_plain else mask.sigmoid())


def export(model, args, folder, cfg=None, check=True, **settings):
    cfg = {**(cfg or {}), "backend_config": settings}
    return mmrewrite.export(model, args, work_dir=folder, cfg=cfg, check=check)


def operators(result):
    return {node.op_type for node in onnx.load(result.files[0]).graph.node}


@pytest.mark.parametrize("portable", [False, True])
def test_attention_is_fused_unless_the_file_is_to_be_portable(tmp_path, portable):
    result = export(Attention(), (torch.randn(2, 5, 16),), tmp_path, check=False, portable=portable)
    assert ("MultiHeadAttention" in operators(result)) is not portable
    x, manifest = torch.randn(2, 5, 16), read_manifest(tmp_path)
    torch.testing.assert_close(mmrewrite.load(tmp_path)(x), Attention()(x))
    expected = [] if portable else ["com.microsoft::MultiHeadAttention"]
    assert manifest.parts[0].non_standard_operators == expected
    assert manifest.runtime == result.report.runtime == f"onnxruntime {onnxruntime.__version__}"
    assert onnx.load(result.files[0]).ir_version == 9  # that of opset 20


@pytest.mark.parametrize("operator", ["com.microsoft::Gelu", "SimplifiedLayerNormalization"])
def test_a_portable_file_is_refused_with_the_line_of_a_non_standard_operator(
    tmp_path, no_rules, operator
):
    @mmrewrite.GRAPH_REWRITERS.register_pass("onnx")
    def own_operator(rewriter, model):
        (node,) = (node for node in model.graph if node.op_type == "Tanh")
        node.domain, _, node.op_type = operator.rpartition("::")

    with pytest.raises(ExportError, match=rf"not standard:\n  {operator}\n.*x\.tanh\(\)"):
        export(lambda x: x.tanh(), (torch.ones(2),), tmp_path, portable=True)


def test_the_command_says_what_the_file_needs(tmp_path, capsys):
    model = ["--model", f"{__file__}:Attention", "--input", "2x5x16", "--no-check"]
    command = ["deploy", "onnxruntime", *model, "--work-dir", str(tmp_path)]
    assert main([*command, "--runtime-version", "1.30"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "opset 20, with the non-standard com.microsoft::MultiHeadAttention" in text
    kept = f"onnxruntime {onnxruntime.__version__}, using only the kernels of 1.30"
    assert kept in text and kept in (tmp_path / "report.html").read_text()
    assert read_manifest(tmp_path).runtime_version == "1.30"


def missing(text, version, opset=20):
    head = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = ir.from_onnx_text(f"{head} g {text}")
    return sorted({what for what, _ in missing_in(releases()[version], model)})


@pytest.mark.parametrize(
    ("graph", "lacks"),
    [
        ("(int32[2,2] x) => (int32[2,2] y) { y = Trilu(x) }", ["Trilu on int32"]),
        ("(float16[2] x) => (float16[2] y) { y = Cos(x) }", []),
        ("(float[2] x) => (float[2] y) { y = HardSwish(x) }", []),
        ("(float[2] x) => (float[2] y) { y = DeformConv(x, x, x) }", ["DeformConv"]),
        (
            "(float[2] x) => (float[2] y) { y = com.microsoft.GroupQueryAttention<causal=0>(x) }",
            ["com.microsoft::GroupQueryAttention with the attribute causal"],
        ),
    ],
)
def test_what_the_oldest_release_lacks_and_the_latest_has(graph, lacks):
    assert (missing(graph, "1.23"), missing(graph, "1.32")) == (lacks, [])


def test_an_operator_that_the_release_lacks_is_refused_with_its_line(tmp_path):
    pytest.importorskip("torchvision")
    cfg = {"rewrite_config": {"disable": ["deform_conv_by_sampling"]}}
    with pytest.raises(ExportError, match=r"1.23 has no CPU kernel for these:\n  DeformConv\n +at"):
        export(Deformable(), (torch.randn(2, 4, 7, 9),), tmp_path, cfg, runtime_version="1.23")


def test_an_opset_that_the_release_lacks_is_refused(tmp_path):
    cfg = {"onnx_config": {"opset_version": 24}}
    with pytest.raises(ConfigError, match="opens none above 23"):
        export(nn.ReLU(), (torch.ones(1),), tmp_path, cfg, runtime_version="1.23")


@pytest.mark.parametrize("version", ["1.23", pytest.param(None, marks=pytest.mark.slow)])
def test_dtypes_are_fitted_to_the_release(tmp_path, version):
    def model(counts, angles, pixels):
        return counts.tril(), angles.cos(), angles.float().cos(), pixels.maximum(pixels.flip(0))

    angles = torch.tensor([0, 1e-9, math.pi / 2, math.pi, -3e11], dtype=torch.float64)
    args = torch.arange(9, dtype=torch.int32).view(3, 3), angles, torch.tensor([3, 255]).byte()
    result = export(model, args, tmp_path, check=bool(version), runtime_version=version)
    lacking = list(missing_in(releases()["1.23"], ir.load(result.files[0])))
    assert len({node for _, node in lacking}) == (0 if version else 3)
    actual = mmrewrite.load(tmp_path)(*args)
    torch.testing.assert_close(actual, model(*args))
    torch.testing.assert_close(actual[1], angles.cos(), rtol=0, atol=1e-15)


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_deformable_convolution_is_sampled_where_the_release_has_none(tmp_path, is_plain):
    pytest.importorskip("torchvision")
    model, cfg = Deformable(is_plain), {"onnx_config": {"dynamic_axes": {"x": AXES}}}
    result = export(model, (torch.randn(2, 4, 7, 9),), tmp_path, cfg, runtime_version="1.23")
    assert "DeformConv" not in operators(result)
    for x in (torch.randn(1, 4, 3, 1), torch.randn(3, 4, 12, 5), 1e4 * torch.randn(1, 4, 5, 5)):
        with torch.no_grad():
            torch.testing.assert_close(mmrewrite.load(tmp_path)(x), model(x), rtol=1e-4, atol=1e-4)


def test_faults_of_older_releases_are_avoided(tmp_path):
    def model(x):
        kept = x[x[:, 0] > 0]
        best = kept.topk(2)
        wide, spectrum = nn.functional.silu(x.double()), torch.fft.rfft(x) * 2
        return kept.sum(-1), kept.argmax(-1), *best, torch.fft.irfft(spectrum, 5), wide.T @ wide

    x = torch.randn(4, 5)
    result = export(model, (x,), tmp_path, check=False, runtime_version="1.23")
    fired = {name for name, rule in result.report.rules.items() if rule.calls}
    assert {"count_axes_from_the_front", "top_k_of_no_rows", "inverse_real_transform"} <= fired
    assert {"keep_float64_products_unfused", "keep_float64_silu_unfused"} <= fired
    for other in (x.abs(), -x.abs(), torch.randn(4, 5)):
        torch.testing.assert_close(mmrewrite.load(tmp_path)(other), model(other))


def test_float32_of_sizes_that_are_never_zero_needs_no_detour(tmp_path):
    args = (torch.randn(4, 5),)
    result = export(
        lambda x: (x.sigmoid() @ x.T).topk(2)[0].sum(-1),
        args,
        tmp_path,
        None,
        False,
        runtime_version="1.23",
    )
    assert not operators(result) & {"Sum", "Size"}
    assert not result.report.rules["count_axes_from_the_front"].calls


def test_a_dtype_of_a_later_ir_version_raises_it():
    text = '<ir_version: 10, opset_import: ["": 18]> g ({}[2] x) => (float[2] y) {{ y = a.B(x) }}'
    found = [lowest_ir_version(ir.from_onnx_text(text.format(t))) for t in ("float", "uint4")]
    assert found == [8, 10]


@pytest.mark.parametrize("domain", ["", "com.microsoft"])
def test_load_says_when_the_runtime_is_older_than_the_files(tmp_path, domain):
    result = export(nn.ReLU(), (torch.ones(1),), tmp_path, check=False)
    model, manifest = onnx.load(result.files[0]), read_manifest(tmp_path)
    model.graph.node[0].op_type, model.graph.node[0].domain = "OfALaterRelease", domain
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, result.files[0])
    write_manifest(tmp_path, replace(manifest, sha256={}, runtime="onnxruntime 1.100.0"))
    with pytest.raises(ExportError, match=r"for onnxruntime 1.100.0, and this.*runtime_version="):
        mmrewrite.load(tmp_path)
    write_manifest(tmp_path, replace(manifest, sha256={}))
    with pytest.raises(ExportError, match="OfALaterRelease") as caught:
        mmrewrite.load(tmp_path)
    assert "Upgrade" not in str(caught.value)


def test_a_release_allows_the_operators_that_it_has():
    limits = Limits.of({"runtime_version": "1.23.2"})
    assert limits.allow("com.microsoft::GroupQueryAttention", "SimplifiedLayerNormalization")
    assert not limits.allow("com.microsoft::GroupQueryAttention", since="1.24")
    assert not limits.allow("com.microsoft::CausalConvWithState")
    assert Limits.of({"runtime_version": "1.32"}).allow("com.microsoft::CausalConvWithState")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"runtime_version": "1.22"}, "oldest ONNX Runtime whose kernels are known is 1.23"),
        ({"runtime_version": "7.0"}, "known for 1.23 to"),
        ({"runtime_version": 1.30}, "in quotes"),
        ({"runtime_version": "latest"}, "in quotes"),
        ({"portable": "perhaps"}, "True or False"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        export(nn.ReLU(), (torch.ones(1),), tmp_path, **settings)
