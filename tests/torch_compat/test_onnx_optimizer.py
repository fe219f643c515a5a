"""The optimizer keeps a model's results where onnxscript's own does not, and still simplifies."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import mmrewrite
from mmrewrite.onnx.optimizer import optimize

X = np.array([[-4, -2, 0, 1e-9], [0.5, 1, 2.5, 7]], np.float32)


def ints(name, *numbers):
    return f"{name} = Constant<value_ints = {list(numbers)}>()"


def floats(**numbers):
    return " ".join(f"{name} = Constant<value = float {{{n}}}>()" for name, n in numbers.items())


CHANGED_BY_STOCK = {
    "epsilon": f"{floats(c=1e-9)} y = Add(c, x)",
    "minus epsilon": f"{floats(c=1e-9)} y = Sub(x, c)",
    "almost one": f"{floats(c=0.999999)} y = Mul(x, c)",
    "over almost one": f"{floats(c=1.000001)} y = Div(x, c)",
    "disjoint clips": f"{floats(a=0, b=1, c=2, d=3)} t = Clip(x, a, b) y = Clip(t, c, d)",
    "relu of a negative clip": f"{floats(a=-3, b=-1)} t = Clip(x, a, b) y = Relu(t)",
    "bound with more axes": f"""a = Constant<value = float[1, 1, 1] {{0}}>() {floats(b=1)}
        t = Max(x, a) y = Min(t, b)""",
    "two clamps of one value": f"""{floats(a=1, b=2, c=3)}
        t = Max(x, a) u = Min(t, b) v = Max(x, b) w = Min(v, c) y = Sub(u, w)""",
    "scatter that adds": """i = Constant<value = int64[2, 1] {0, 1}>() t = Abs(x)
        y = ScatterND<reduction = "add">(x, i, t)""",
    "regrouped product": f"""{ints("s", 2, 2, 1, 2)} {ints("t", 2, 1, 2, 1)} {ints("u", 2, 2, 1, 1)}
        {ints("v", 2, 1, 2, 2)} r = Reshape(x, s) a = Neg(r) m = ReduceMax<keepdims = 0>(x)
        c = Constant<value = float[2, 2, 1] {{1, 2, 3, 4}}>() b = Mul(c, m)
        a2 = Reshape(a, v) b2 = Reshape(b, t) p = MatMul(a2, b2) y = Reshape(p, u)""",
    "odd halves": f"""{ints("z", 0)} {ints("o", 1)} {ints("e", 3)} t = Slice(x, z, e, o) u = Neg(t)
        b = Slice(u, o, e, o) a = Slice(u, z, o, o) y = Concat<axis = 1>(b, a)""",
    "wrapping cast": """s = Shape(x) c = ConstantOfShape<value = int64[1] {-1}>(s)
        t = Cast<to = 2>(c) y = Cast<to = 1>(t)""",
    "batch statistics": f"""w = Constant<value = float[4, 4] {{{str(list(range(16)))[1:-1]}}}>()
        o = Constant<value = float[4] {{1, 1, 1, 1}}>() w1 = Neg(w) o1 = Abs(o) g = Gemm(x, w1)
        y, m, v = BatchNormalization<training_mode = 1>(g, o1, o1, o1, o1)""",
}
CHANGED_AT_DYNAMIC_SIZES = {
    "distance of a size": f"""s = Shape<end = 1>(x) {ints("c", -5)} t = Add(s, c) a = Abs(t)
        y = Cast<to = 1>(a)""",
    "matrix of sizes": f"""s = Shape(x) t = Concat<axis = 0>(s, s) {ints("c", 2, 2)} {ints("i", 1)}
        m = Reshape(t, c) r = Gather<axis = 0>(m, i) y = Cast<to = 1>(r)""",
}
SIMPLIFIED = {
    "Neg": f"{floats(a=0, b=1)} t = Add(x, a) u = Mul(b, t) y = Neg(u)",
    "Clip": f"{floats(a=-1, b=2)} t = Relu(x) y = Clip(t, a, b)",
}


def parsed(body, rows=2, shape=None):
    model = ir.from_onnx_text(
        f"""<ir_version: 10, opset_import: ["" : 20]>
        main (float[{rows}, 4] x) => (float[] y) {{ {body} }}"""
    )
    model.graph.outputs[0].shape = shape and ir.Shape(shape)
    return model


def run(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, {"x": X})[0]


@pytest.mark.parametrize("name", [*CHANGED_BY_STOCK, *CHANGED_AT_DYNAMIC_SIZES])
def test_results_are_kept(name):
    body = (CHANGED_BY_STOCK | CHANGED_AT_DYNAMIC_SIZES)[name]
    model = parsed(body, 2 if name in CHANGED_BY_STOCK else "n")
    expected = run(model)
    optimize(model)
    np.testing.assert_array_equal(run(model), expected, strict=True)


def test_a_dynamic_size_beside_an_empty_axis():
    body = f"""{ints("z", 0)} {ints("o", 1)} e = Slice(x, z, z, o) s = Shape<end = 1>(x)
        t = Concat<axis = 0>(s, z, o) y = Reshape<allowzero = 1>(e, t)"""
    optimize(model := parsed(body, "n", ["n", 0, 1]))
    assert run(model).shape == (2, 0, 1)


@pytest.mark.parametrize("left", SIMPLIFIED)
def test_exact_matches_are_still_simplified(left):
    model = parsed(SIMPLIFIED[left])
    expected = run(model)
    optimize(model)
    assert [node.op_type for node in model.graph] == [left]
    np.testing.assert_array_equal(run(model), expected)


class Guarded(torch.nn.Module):
    def forward(self, x):
        unit = x / (x.norm(dim=1, keepdim=True) + 1e-8)
        return unit, torch.log(x.relu() + 1e-12), (1 - x.sign() * 0.999999).log()


def test_epsilons_survive_a_users_own_export():
    x = torch.tensor([[0.0, 0, 0], [1, -2, 3]])
    with mmrewrite.RewriterContext(None, "onnxruntime"):
        program = torch.onnx.export(Guarded().eval(), (torch.randn(2, 3),), verbose=False)
    assert_close(tuple(program(x)), Guarded()(x))
