"""Graph rules edit the captured program and the ONNX graph, and are rules like any other."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmrewrite import GRAPH_REWRITERS, MismatchError, RewriterContext, RuleError, export, load
from mmrewrite.core.activation import Lowering, run_passes
from mmrewrite.graph import trace_module
from mmrewrite.rewriters.context import current_activation

pytestmark = pytest.mark.usefixtures("no_rules")
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, function=lambda x: (x * torch.sigmoid(x)).relu()):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def swish(x):
    return x * torch.sigmoid(x)


def operators(work_dir):
    return [node.op_type for node in onnx.load(work_dir / "end2end.onnx").graph.node]


def rewritten(function, **options):
    with (
        RewriterContext(**options) as context,
        Lowering(current_activation(), "program") as lowering,
    ):
        program = torch.export.export(Net(function), (X.clone(),))
        program = run_passes(lowering.program_passes, program)
    program.validate()
    return program.module(), context.report.rules


def test_patterns_on_the_program_and_on_onnx(tmp_path):
    @GRAPH_REWRITERS.register_pattern(swish)
    def by_tanh(rewriter, x):
        half = torch.tensor([0.5]) * x.reshape(x.shape[0], -1)
        return half * (1 + half.tanh())

    @GRAPH_REWRITERS.register_pattern(lambda op, x: op.Relu(x), on="onnx", backend="onnxruntime")
    def by_max(rewriter, op, x):
        return op.Max(x, op.Constant(value_float=0.0))

    @GRAPH_REWRITERS.register_pass("decomposed")
    def finds_nothing(rewriter, program):
        rewriter.note("Nothing to see.")
        return 0

    rules = export(Net(), (X,), work_dir=tmp_path, dynamic_axes=[{0: "n"}]).report.rules
    assert {"Tanh", "Max"} <= set(operators(tmp_path))
    assert not {"Sigmoid", "Relu"} & set(operators(tmp_path))
    assert_close(load(tmp_path)(X.repeat(3, 1)), Net()(X.repeat(3, 1)))
    assert [rules[name].calls for name in ("by_tanh", "by_max", "finds_nothing")] == [1, 1, 0]
    assert rules["finds_nothing"].targets[0].notes == ("Nothing to see.",)


def test_a_wrong_pass_is_blamed_and_can_be_switched_off(tmp_path):
    @GRAPH_REWRITERS.register_pattern(swish)
    def right(rewriter, x):
        return F.silu(x)

    @GRAPH_REWRITERS.register_pass("onnx")
    def wrong(rewriter, model):
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"

    with pytest.raises(MismatchError) as caught:
        export(Net(), (X,), work_dir=tmp_path)
    assert caught.value.culprits == ["wrong"]
    result = export(Net(), (X,), work_dir=tmp_path, cfg={"rewrite_config": {"disable": ["wrong"]}})
    assert result.report.rules["wrong"].status == "disabled"


def test_a_backends_replacement_beats_the_default_and_order_holds():
    calls = []

    @GRAPH_REWRITERS.register_pattern(swish)
    def general(rewriter, x):
        return F.silu(x)

    @GRAPH_REWRITERS.register_pattern(swish, backend="ncnn", gain=2)
    def special(rewriter, x):
        calls.append(rewriter.backend)
        return x * rewriter.gain

    @GRAPH_REWRITERS.register_pass("program", order=-1)
    def earlier(rewriter, program):
        calls.append("earlier")

    module, rules = rewritten(lambda x: swish(swish(x)), backend="ncnn")
    assert_close(module(X), X * 4)
    assert (rules["general"].status, calls) == ("shadowed", ["earlier", "ncnn", "ncnn"])


def overwritten_in_between(x):
    x = x + 0
    gate = torch.sigmoid(x)
    x[0].add_(1)
    return x * gate


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * torch.sigmoid(-x),
        lambda x: (x * (gate := torch.sigmoid(x)), gate),
        overwritten_in_between,
        lambda x: swish(x[0]),
    ],
)
def test_a_near_miss_is_left_alone(function):
    @GRAPH_REWRITERS.register_pattern(swish)
    def matrices_only(rewriter, x):
        return F.silu(x) if x.dim() == 2 else None

    module, rules = rewritten(function)
    assert rules["matrices_only"].status == "idle"
    assert_close(module(X), function(X))


def test_a_result_that_is_an_operand_is_not_overwritten():
    @GRAPH_REWRITERS.register_pattern(lambda x: x.neg().neg())
    def cancel(rewriter, x):
        return x

    module, rules = rewritten(lambda x: x.neg().neg().add_(1) * x)
    assert rules["cancel"].calls == 1
    assert_close(module(X.clone()), (X + 1) * X)


def test_a_malformed_rule_is_named():
    with pytest.raises(RuleError, match="Did you mean 'onnx'"):
        GRAPH_REWRITERS.register_pass("onx")

    @GRAPH_REWRITERS.register_pattern(lambda x, w: F.conv2d(x, w))
    def needs_example(rewriter, x, w):
        return None

    with pytest.raises(RuleError, match=r"needs_example \(.*test_rules.py.*example="):
        rewritten(swish)


def test_an_edited_trace_goes_through_export(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Net(lambda x: x.view(x.shape[0], 2, -1)), nn.Flatten())
    traced = trace_module(model, X)
    graph = traced.graph
    graph.replace_node({graph.inputs[0]: graph.insert_function(torch.tanh, graph.inputs[0])})
    for form in (traced, traced.flatten()):
        export(form, (X,), work_dir=tmp_path, dynamic_axes=[{0: "n"}])
        assert_close(load(tmp_path)(input=X[:1]), model(X[:1].tanh()))
