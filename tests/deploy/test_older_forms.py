"""A node that is lowered to an older opset computes what it did."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from mmrewrite.onnx.opsets.conversion import lower_opset

HEAD = """<ir_version: 10, opset_import: ["" : 18]>
g (float[n, 3, m] x) => ({outputs})
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] last = {{-1}}, int64 k = {{1}},
 float half = {{0.5}}, float[1] gain = {{1.5}}, float hundred = {{100}}, int64 low = {{-20}}>
{{ scaled = Mul(x, hundred) i = Cast<to = 7>(scaled) {body} }}"""

# The body, the type of its result, and the lowest opset that it reaches.
CASES = {
    "y = ReduceMean<keepdims = 0>(x, last)": ("float[n, 3]", 11),
    "y = ReduceSum<noop_with_empty_axes = 1>(x)": ("float[n, 3, m]", 11),
    "y = ReduceMax<keepdims = 0>(x)": ("float", 11),
    "a = Unsqueeze(x, last) b = Unsqueeze(a, zero) y = Squeeze(b, last)": ("float[1, n, 3, m]", 11),
    "a, y = Split<axis = 2, num_outputs = 2>(x)": ("float[n, 3, ?]", 11),
    "a, y = Split<axis = 1, num_outputs = 2>(x)": ("float[n, 1, m]", 11),
    "p = Constant<value_ints = [1, 2]>() y = Pad(x, p, half, last)": ("float[n, 3, ?]", 11),
    's = Constant<value_ints = [7]>() y = Resize<axes = [2], mode = "linear">(x, , , s)': (
        "float[n, 3, 7]",
        11,
    ),
    "y = Resize<axes = [-1]>(x, , gain)": ("float[n, 3, ?]", 11),
    "y = Mish(x)": ("float[n, 3, m]", 11),
    "y = HardSwish(scaled)": ("float[n, 3, m]", 11),
    "y = Celu<alpha = 2.0>(x)": ("float[n, 3, m]", 11),
    "s = Shape<start = -1>(x) w = Expand(gain, s) y = LayerNormalization(x, w, w)": (
        "float[n, 3, m]",
        11,
    ),
    "y = Shape<start = 1, end = -1>(x)": ("int64[1]", 11),
    "y = CastLike(i, x)": ("float[n, 3, m]", 11),
    "y = Trilu<upper = 0>(x, k)": ("float[n, 3, m]", 11),
    "y = Trilu(i)": ("int64[n, 3, m]", 11),
    "y = Softmax<axis = 1>(x)": ("float[n, 3, m]", 11),
    "y = LogSoftmax(x)": ("float[n, 3, m]", 11),
    "r = Sqrt(x) y = GreaterOrEqual(r, half)": ("bool[n, 3, m]", 11),
    "y = LessOrEqual(i, k)": ("bool[n, 3, m]", 11),
    "a = Min(i, k) y = Max(a, low, last)": ("int64[n, 3, m]", 11),
    "y = Clip(i, low, k)": ("int64[n, 3, m]", 11),
    "j = Cast<to = 6>(i) y = Relu(j)": ("int32[n, 3, m]", 11),
    "j = Cast<to = 2>(i) y = Add(j, j)": ("uint8[n, 3, m]", 11),
    "y = Pow(x, k)": ("float[n, 3, m]", 11),
    """s = ReduceSum<keepdims = 0>(x) c = Greater(s, half) y = If(c) <
       then_branch = a () => (float[n, 3, m] p) { p = Softmax<axis = 0>(x) },
       else_branch = b () => (float[n, 3, m] q) { q = HardSwish(x) }>""": ("float[n, 3, m]", 11),
    'y = Einsum<equation = "abc->ca">(x)': ("float[m, n]", 12),
    "y = ArgMax<select_last_index = 1>(x)": ("int64[1, 3, m]", 12),
    "s = Shape<end = 1>(one) y = ReduceSum(x, s)": ("float[n, 1, m]", 13),
    'j = Mul(i, zero) y = ScatterElements<reduction = "add">(x, j, x)': ("float[n, 3, m]", 16),
    'j = Mul(i, zero) y = ScatterElements<reduction = "max">(x, j, x)': ("float[n, 3, m]", 18),
    'y = Resize<axes = [2], antialias = 1, mode = "linear">(x, , gain)': ("float[n, 3, ?]", 18),
}


@pytest.fixture
def run(tmp_path):
    import onnxruntime

    def run(model, *inputs):
        ir.save(model, path := tmp_path / "model.onnx")
        onnx.checker.check_model(path, full_check=True)
        names = [value.name for value in model.graph.inputs]
        return onnxruntime.InferenceSession(path).run(None, dict(zip(names, inputs, strict=True)))[
            0
        ]

    return run


@pytest.mark.parametrize("body", CASES)
def test_a_lowered_node_computes_the_same(run, body):
    result, lowest = CASES[body]
    model = ir.from_onnx_text(HEAD.format(outputs=f"{result} y", body=body))
    lowered, obstacle = lower_opset(model, 11, ["n", "m"])
    assert (lowered.opset_imports[""], obstacle is None) == (lowest, lowest == 11)
    for shape in ((2, 3, 5), (1, 3, 4)):
        x = np.random.default_rng(shape).normal(size=shape).astype(np.float32)
        np.testing.assert_allclose(run(lowered, x), run(model, x), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("result", "shapes"),
    [
        ("[2, u, 2]", [((0, 4), (2, 0, 2)), ((3, 4), (2, 3, 2))]),
        ("[n, u]", [((0, 4), (5, 0)), ((3, 4), (6, 2))]),
        ("[u, v, w]", [((0, 4), (3, 0, 0)), ((0, 4), (0, 0, 0)), ((3, 4), (2, 3, 2))]),
    ],
)
def test_a_reshape_keeps_sizes_of_zero(run, result, shapes):
    model = ir.from_onnx_text(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        g (float[rows, 4] x, int64[?] s) => (float{result} y)
        {{ y = Reshape<allowzero = 1>(x, s) }}"""
    )
    lowered, _ = lower_opset(model, 11, ["n"])
    for before, after in shapes:
        x = np.random.default_rng(0).normal(size=before).astype(np.float32)
        np.testing.assert_array_equal(
            run(lowered, x, np.array(after)), x.reshape(after), strict=True
        )


def test_no_new_name_is_used_both_inside_and_outside_a_branch():
    body = next(body for body in CASES if "If(" in body).replace("y = If", "z = If")
    model = ir.from_onnx_text(HEAD.format(outputs="float[n, 3, m] y", body=f"{body} y = Mish(z)"))
    graph = lower_opset(model, 11)[0].graph
    names = [value.name for node in graph.all_nodes() for value in node.outputs]
    assert len(set(names)) == len(names)
