import importlib.util

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite import OPERATOR_REWRITERS, SYMBOLICS_REGISTER, RewriterContext, RuleError
from mmrewrite.core import registry
from mmrewrite.rewriters.onnx_builder import loop, where


@pytest.fixture(autouse=True)
def built_in_rules_only(monkeypatch):
    with RewriterContext(None):
        monkeypatch.setattr(registry, "_rules", dict(registry._rules))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def export(function, folder, **options):
    model, axes = Calls(function), [{0: "n"}]
    return mmrewrite.export(
        model, (torch.randn(4, 3),), work_dir=folder, dynamic_axes=axes, **options
    )


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_a_users_decomposition_beats_the_built_in_rule(tmp_path):
    @OPERATOR_REWRITERS.register_decomposition(torch.ops.aten.hypot, power=2)
    def plain_hypot(call, a, b):
        call.note("It overflows sooner.")
        return (a**call.power + b**call.power).sqrt()

    result = export(lambda x: x.hypot(x + 1), tmp_path)
    mine, built_in = result.report.rules["plain_hypot"], result.report.rules["hypotenuse"]
    assert (mine.status, mine.calls, built_in.status) == ("fired", 1, "shadowed")
    assert mine.targets[0].notes == ("It overflows sooner.",)
    assert "Where" not in op_types(result.files[0])


def test_a_declined_call_goes_to_the_next_rule_and_then_to_stock(tmp_path):
    @OPERATOR_REWRITERS.register_translation("cumprod", when=lambda call: call.dim == 1)
    def by_loop(g, x, dim):
        def multiply(j, product):
            return [product * x.take(dim, j)] * 2

        return loop(x.size(dim), multiply, x.take(dim, 0) * 0 + 1)[1].mT

    @OPERATOR_REWRITERS.register_decomposition("aten::tanh.default aten.mish")
    def never(call, x):
        return NotImplemented

    result = export(lambda x: (x.cumprod(1) + x.cumprod(0)).tanh(), tmp_path)
    calls = [result.report.rules[name].calls for name in ("by_loop", "running_product", "never")]
    assert calls == [1, 1, 0]
    assert "Tanh" in op_types(result.files[0])


def test_inside_a_rule_its_own_operator_is_the_original(tmp_path):
    @OPERATOR_REWRITERS.register_decomposition("sin")
    def odd(call, x):
        return -torch.sin(-x)

    assert op_types(export(torch.sin, tmp_path).files[0]) == ["Neg", "Sin", "Neg"]


def test_a_wrong_rule_is_blamed(tmp_path):
    @OPERATOR_REWRITERS.register_translation("relu")
    def leaky(g, x):
        return where(x > 0, x, x * 0.5)

    with pytest.raises(mmrewrite.MismatchError) as raised:
        export(torch.relu, tmp_path)
    assert raised.value.culprits == ["leaky"]


def test_a_symbolic_shadows_the_built_in_rule(tmp_path):
    @SYMBOLICS_REGISTER.register_symbolic("lgamma", is_pytorch=True)
    def node(symbolic_wrapper, g, x):
        return g.op("mine::LogGamma", x)

    with RewriterContext(None, backend="onnxruntime") as context:
        torch.onnx.export(Calls(torch.lgamma).eval(), (torch.rand(3),), tmp_path / "m.onnx")
    assert op_types(tmp_path / "m.onnx") == ["LogGamma"]
    assert context.report.rules["stirling_lgamma"].status == "shadowed"


@pytest.mark.parametrize("opset", [18, pytest.param(23, marks=pytest.mark.slow)])
def test_the_rules_serve_a_users_own_export(tmp_path, opset):
    model = Calls(lambda x: (x.mT @ x / len(x)).inverse().cummax(0).values.double().atan()).eval()
    shapes, path = ({0: "n"},), tmp_path / "m.onnx"
    with RewriterContext(None, backend="onnxruntime"):
        torch.onnx.export(
            model, (torch.randn(5, 3),), path, dynamic_shapes=shapes, opset_version=opset
        )
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    x = torch.randn(9, 3)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x), rtol=1e-4, atol=1e-5)
    with pytest.raises(torch.onnx.OnnxExporterError):  # nothing is left behind
        torch.onnx.export(model, (x,), path)


def test_a_custom_translation_table_beats_the_built_in_rule(tmp_path):
    from onnxscript import opset18

    def negate(self):
        return opset18.Neg(self)

    model, table = Calls(torch.lgamma).eval(), {torch.ops.aten.lgamma.default: negate}
    with RewriterContext(None, backend="onnxruntime"):
        torch.onnx.export(
            model, (torch.rand(3),), tmp_path / "m.onnx", custom_translation_table=table
        )
    assert op_types(tmp_path / "m.onnx") == ["Neg"]


def test_no_rule_fires_where_stock_is_right(tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.Upsample(scale_factor=2),
        nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Softmax(1),
    )
    axes = [{2: "h", 3: "w"}]
    result = mmrewrite.export(
        model, (torch.randn(1, 3, 8, 8),), work_dir=tmp_path, dynamic_axes=axes
    )
    rules = result.report.rules.values()
    assert [
        r.name for r in rules if r.status == "fired" and r.rule.registry.kind == "operator"
    ] == []


def test_a_misspelt_operator_gets_the_nearest_name():
    OPERATOR_REWRITERS.register_decomposition("cumax")(lambda call, x, dim: x)
    with pytest.raises(RuleError, match="Did you mean 'cummax'"), RewriterContext(None):
        pass


@pytest.mark.parametrize("option", [{"when": True}, {"numbers": "odd"}, {"shapes": True}])
def test_a_malformed_option_is_refused(option):
    with pytest.raises(RuleError, match=next(iter(option))):
        OPERATOR_REWRITERS.register_translation("relu", **option)


def test_a_translation_must_return_values(tmp_path):
    @OPERATOR_REWRITERS.register_translation("relu")
    def forgetful(g, x):
        g.op("Relu", x)

    with pytest.raises(RuleError, match=r"forgetful .* must return"):
        export(torch.relu, tmp_path)


def test_every_built_in_target_exists():
    from mmrewrite.rewriters.sites import site_of
    from mmrewrite.torch_compat.overloads import overloads_of

    if importlib.util.find_spec("transformers"):
        importlib.import_module("transformers.integrations.moe")  # which defines an operator
    for rule in registry.all_rules():
        for name in rule.target.split() if rule.registry is OPERATOR_REWRITERS else ():
            library = name.partition(".")[0]
            is_optional = library in ("transformers", "monai", "ultralytics") or library[:2] == "mm"
            if is_optional and not importlib.util.find_spec(library):
                continue
            assert (site_of if rule.options["form"] == "capture" else overloads_of)(name), name
