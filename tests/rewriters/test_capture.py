"""Whatever captures without a context captures inside one, with each rule applied once."""

import dataclasses
import enum
import io
import math
import sys

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

from mmrewrite import FUNCTION_REWRITERS, RewriterContext

pytestmark = pytest.mark.usefixtures("no_rules")


def run_onnx(model, args, dynamo):
    file = io.BytesIO()
    torch.onnx.export(model, args, file, dynamo=dynamo, verbose=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    feed = {item.name: x.numpy() for item, x in zip(session.get_inputs(), args, strict=True)}
    return lambda *_: [torch.from_numpy(array) for array in session.run(None, feed)]


def run_compiled(model, args):
    torch.compiler.reset()
    result = torch.compile(model, backend="aot_eager", fullgraph=True)(*args)
    return lambda *_: result


CAPTURES = {
    "eager": lambda model, args: (lambda result: lambda *_: result)(model(*args)),
    "trace": lambda model, args: torch.jit.trace(model, args, check_trace=False),
    "export": lambda model, args: torch.export.export(model, args).run_decompositions().module(),
    "strict": lambda model, args: torch.export.export(model, args, strict=True).module(),
    "torchscript_onnx": lambda model, args: run_onnx(model, args, False),
    "dynamo_onnx": lambda model, args: run_onnx(model, args, True),
    "compile": run_compiled,
}
if not hasattr(torch.jit, "trace"):  # gone from torch 2.16
    del CAPTURES["trace"]
DYNAMO_ERA = ["export", "strict", "dynamo_onnx", "compile"]


class Calls(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


def raise_by_100(target):
    @FUNCTION_REWRITERS.register_rewriter(target)
    def raised(rewriter, *args, **kwargs):
        return rewriter.origin_func(*args, **kwargs) - (-100)


def assert_captures(capture, model, args, expected):
    with RewriterContext({}):
        captured = CAPTURES[capture](model.eval(), args)
    torch.testing.assert_close(pytree.tree_leaves(captured(*args)), pytree.tree_leaves(expected))


def closing_over(scale):
    class Scaled(nn.Module):
        @property
        def factor(self):
            return scale

        def forward(self, x):
            return x * self.factor

    return Scaled


class Field(enum.IntEnum):
    X = 0
    Y = 1
    HEADING = 2

    @classmethod
    @property
    def POINT(cls):
        return slice(cls.X, cls.Y + 1)


def assign_by_field(x):
    x = x.clone()
    x[..., Field.POINT] = x[..., Field.POINT] * 2
    x[..., Field.HEADING] = x[..., Field.HEADING].tanh()
    return x


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name=f"{__name__}.Pair")

TARGETS = {
    "torch.Tensor.__add__": lambda x: x + x,
    "torch.Tensor.mul": lambda x: 2 * x,
    "torch.Tensor.div": lambda x: x / 2,
    "torch.Tensor.pow": lambda x: x**2,
    "torch.Tensor.__matmul__": lambda x: x @ x,
    "torch.Tensor.neg": lambda x: -x,
    "torch.Tensor.T": lambda x: x.T,
    "torch.Tensor.detach": lambda x: x.detach(),
    "torch.zeros": lambda x: torch.zeros(3) + x,
    "torch.einsum": lambda x: torch.einsum("ij->ji", x),
    "torch.layer_norm": lambda x: F.layer_norm(x, (3,)),
    "torch.nn.functional.max_pool1d": lambda x: F.max_pool1d(x[None], 2),
    "torch.nn.functional.sigmoid": lambda x: F.sigmoid(x),
    "torch.linalg.vector_norm": lambda x: torch.linalg.vector_norm(x, dim=0),
    "math.sqrt": lambda x: x + math.sqrt(4),
}


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("target", TARGETS)
def test_each_kind_of_target_is_rewritten_once(target, capture):
    model, x = Calls(TARGETS[target]), torch.rand(3, 3)
    expected = model(x) + 100
    raise_by_100(target)
    assert_captures(capture, model, (x,), expected)


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("ruled", ["the property", "something else"])
def test_a_property_that_closes_over_a_variable(capture, ruled):
    kind, x = closing_over(3.0), torch.rand(2)
    raise_by_100(kind.factor if ruled == "the property" else "torch.erf")
    assert_captures(capture, kind(), (x,), x * (103 if ruled == "the property" else 3))


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python has no class properties any more")
@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("ruled", ["the slice", "something else"])
def test_enum_members_as_indices_and_slices_in_an_assignment(capture, ruled):
    x = torch.rand(2, 4)
    expected = assign_by_field(x)
    raise_by_100("torch.erf")
    if ruled == "the slice":
        expected[:, 1] = x[:, 1]

        @FUNCTION_REWRITERS.register_rewriter(f"{__name__}.Field.POINT")
        def only_x(rewriter, cls):
            return slice(0, rewriter.origin_func(cls).stop - 1)

    assert_captures(capture, Calls(assign_by_field), (x,), expected)
    assert slice(0, 2) == Field.POINT


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_forward_with_no_inputs(capture):
    class Constant(nn.Module):
        def forward(self):
            return torch.ones(2).tanh()

    raise_by_100("torch.Tensor.tanh")
    raise_by_100(Constant.forward)
    assert_captures(capture, Constant(), (), torch.full((2,), math.tanh(1) + 200))


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_forward_that_reads_the_pytree_registry(capture):
    def read(x):
        return x.tanh() if dict in pytree.SUPPORTED_NODES and Pair in pytree.SUPPORTED_NODES else x

    x = torch.rand(2)
    raise_by_100("torch.Tensor.tanh")
    assert_captures(capture, Calls(read), (x,), x.tanh() + 100)


@pytest.mark.parametrize("capture", DYNAMO_ERA)
def test_an_output_class_that_is_registered_with_pytree(capture):
    x = torch.rand(2)
    raise_by_100("torch.Tensor.tanh")
    assert_captures(capture, Calls(lambda x: Pair(x.tanh(), x * 2)), (x,), (x.tanh() + 100, x * 2))


def double(x):
    return x * 2


@pytest.mark.parametrize("capture", DYNAMO_ERA)
def test_rules_reach_the_branches_of_a_cond(capture):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: double(x.tanh()), lambda x: x.cos(), (x,))

    x = torch.rand(2)
    raise_by_100("torch.Tensor.tanh")
    raise_by_100(double)
    assert_captures(capture, Calls(branch), (x,), (x.tanh() + 100) * 2 + 100)


def test_indexing_by_a_symbolic_size_is_rewritten_and_stays_symbolic():
    raise_by_100("torch.Tensor.__getitem__")
    model, shapes = Calls(lambda x: x[: x.shape[0] - 1]), [{0: torch.export.Dim.DYNAMIC}]
    with RewriterContext({}):
        program = torch.export.export(model, (torch.rand(5),), dynamic_shapes=shapes)
    x = torch.rand(9)
    torch.testing.assert_close(program.module()(x), x[:8] + 100)


@pytest.mark.parametrize("capture", ["torchscript_onnx", "dynamo_onnx"])
@pytest.mark.parametrize("method", ["detach", "contiguous", "cpu", "clone", "to"])
def test_a_rule_does_not_reach_the_exporters_handling_of_weights(capture, method):
    model, x = nn.Linear(2, 2), torch.rand(1, 2)
    raise_by_100(f"torch.Tensor.{method}")
    assert_captures(capture, model, (x,), model(x))


def test_counting_calls_does_not_recompile():
    raise_by_100("torch.tanh")
    graphs = []
    torch.compiler.reset()
    function = torch.compile(
        lambda x: torch.tanh(x), backend=lambda graph, _: graphs.append(graph) or graph
    )
    with RewriterContext({}) as context:
        for _ in range(3):
            assert function(torch.zeros(1)) == 100
    assert len(graphs) == 1 and context.report.rules["raised"].status == "fired"
