"""One symbolic gives the same numbers under both ONNX exporters."""

import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from mmrewrite import SYMBOLICS_REGISTER, RewriterContext, RuleError

pytestmark = pytest.mark.usefixtures("no_rules")
both_exporters = pytest.mark.parametrize("dynamo", [False, True])


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def exported(call, dynamo):
    file = io.BytesIO()
    sizes = {"dynamic_shapes": [{0: "n"}]} if dynamo else {"dynamic_axes": {"x": {0: "n"}}}
    with RewriterContext():
        options = {"dynamo": dynamo, "opset_version": 18, "input_names": ["x"], **sizes}
        torch.onnx.export(Calls(call).eval(), (torch.randn(3, 4),), file, **options)
    return file.getvalue()


def assert_same_numbers(call, dynamo, expected=None):
    x = torch.randn(7, 4, generator=torch.Generator().manual_seed(0))
    session = onnxruntime.InferenceSession(exported(call, dynamo))
    actual = torch.from_numpy(session.run(None, {"x": x.numpy()})[0])
    torch.testing.assert_close(actual, (expected or call)(x))


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power):
        array = x.detach().numpy()
        return torch.from_numpy(np.abs(array) ** power), torch.from_numpy(array.sum(1))

    @staticmethod
    def symbolic(g, x, power):
        exponent = g.op("Constant", value_t=torch.tensor(float(power)))
        axes = g.op("Constant", value_t=torch.tensor([1]))
        raised = g.op("Pow", g.op("Abs", x), exponent).setType(x.type())
        return raised, g.op("ReduceSum", x, axes, keepdims_i=0)


class Modern(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x[x[:, 0] > 0]

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def symbolic(g, x):
        first = g.op("Gather", x, g.op("Constant", value_t=torch.tensor(0)), axis_i=1)
        keep = g.op("Greater", first, g.op("Constant", value_t=torch.tensor(0.0)))
        return g.op("Compress", x, keep, axis_i=0)


@both_exporters
def test_a_function_that_leaves_torch_and_has_two_outputs(dynamo):
    def call(x):
        raised, sums = InNumpy.apply(x, 2)
        return raised.mean(1) + sums

    assert_same_numbers(call, dynamo)


@both_exporters
def test_a_function_whose_result_has_a_size_that_the_data_decides(dynamo):
    assert_same_numbers(lambda x: Modern.apply(x).cos(), dynamo)


@both_exporters
def test_a_symbolic_can_build_on_the_stock_one(dynamo):
    @SYMBOLICS_REGISTER.register_symbolic("softmax", is_pytorch=True)
    def negated(symbolic_wrapper, g, *args):
        return g.op("Neg", symbolic_wrapper.origin_func(g, *args))

    assert_same_numbers(lambda x: x.softmax(1), dynamo, lambda x: -x.softmax(1))


@both_exporters
def test_a_symbolic_can_drop_its_operator(dynamo):
    @SYMBOLICS_REGISTER.register_symbolic(torch.ops.aten.relu)
    def dropped(symbolic_wrapper, g, x):
        return x

    assert_same_numbers(lambda x: x.relu() + x, dynamo, lambda x: 2 * x)


def test_attributes_of_opset_11_become_inputs():
    @SYMBOLICS_REGISTER.register_symbolic("unsqueeze", is_pytorch=True, arg_descriptors=["v", "i"])
    def old(symbolic_wrapper, g, x, dim):
        return g.op("Mul", g.op("Unsqueeze", x, axes_i=[dim]), 1)

    assert_same_numbers(lambda x: x.unsqueeze(1), True)
    onnx.checker.check_model(onnx.load_from_string(exported(lambda x: x.unsqueeze(1), True)), True)


@pytest.mark.parametrize(
    "target, options, message",
    [
        ("cumin", {"is_pytorch": True}, "'cummin'"),
        ("cummin", {}, "is_pytorch=True"),
        ("torch.nn.Linear", {}, "neither an autograd.Function nor an operator"),
        ("cummin", {"is_pytorch": True, "arg_descriptors": ["int"]}, "arg_descriptors"),
    ],
)
def test_bad_declarations(target, options, message):
    with pytest.raises(RuleError, match=message):
        SYMBOLICS_REGISTER.register_symbolic(target, **options)(lambda wrapper, g, x: x)
        RewriterContext().__enter__()
