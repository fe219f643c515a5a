"""What TensorRT's ONNX parser takes, after the operator table of onnx-tensorrt 10.15."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import onnx_ir as ir

OPSETS = range(9, 25)
LARGEST_K = 3839  # its header allows 3840, and its parser's table only less
MOST_BOXES = 5000  # that its NMS sees of one image, in all classes together
WITHIN_LIMITS = "mmrewrite.within_limits"  # a key in the metadata of a node that a rule has bounded

_FLOATS = ("FLOAT", "FLOAT16", "BFLOAT16", "DOUBLE")  # it computes a double as a float
_NUMBERS = (*_FLOATS, "INT32", "INT64")
_ANY = (*_NUMBERS, "BOOL")
_OPERATORS_BY_DTYPES = {
    _FLOATS: """
        Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Clip
        Conv ConvTranspose Cos Cosh CumSum DeformConv Dropout Einsum Elu Erf Exp Floor GRU Gemm
        GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample GroupNormalization HardSigmoid
        HardSwish Hardmax InstanceNormalization IsInf LRN LSTM LayerNormalization LeakyRelu Log
        LogSoftmax LpNormalization LpPool MatMul MaxPool MeanVarianceNormalization Mish
        NonMaxSuppression NonZero PRelu QuantizeLinear RMSNormalization RNN RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike Reciprocal Resize RoiAlign RotaryEmbedding
        Round STFT Scan Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
        ThresholdedRelu Upsample""",
    _NUMBERS: """
        Abs Add ArgMax ArgMin BlackmanWindow DepthToSpace Div Equal Gelu Greater GreaterOrEqual
        HammingWindow HannWindow IsNaN Less LessOrEqual Max Mean Min Mod Mul Neg Pad Pow Range
        ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare Relu Scatter ScatterElements ScatterND Shrink Sign SpaceToDepth
        Sub Sum TensorScatter TopK""",
    _ANY: """
        Concat Constant ConstantOfShape Expand EyeLike Flatten Gather GatherElements GatherND
        Identity If Loop OneHot Reshape ReverseSequence Shape Size Slice Split Squeeze Tile
        Transpose Trilu Unsqueeze Where""",
    (*_ANY, "UINT8"): "Cast CastLike",
    ("BOOL",): "And Not Or Xor",
    ("INT8", "INT4", "FLOAT8E4M3FN", "FLOAT4E2M1"): "DequantizeLinear",
}
DTYPES = {op: dtypes for dtypes, ops in _OPERATORS_BY_DTYPES.items() for op in ops.split()}

_ATTRIBUTES: dict[str, dict[str, tuple[Any, ...]]] = {
    "Resize": {
        "mode": ("nearest", "linear", "cubic"),  # the table omits cubic, which the parser takes
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": (
            *("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
            *("asymmetric", "align_corners"),
        ),
    },
    "ScatterND": {"reduction": ("none",)},
    "TopK": {"sorted": (1,)},
    "LSTM": {"layout": (0,), "input_forget": (0,)},
}


def objections(model: ir.Model) -> Iterator[tuple[str, ir.Node | None]]:
    """A node of another domain is a plugin's, about which the table says nothing."""
    if (opset := model.opset_imports[""]) not in OPSETS:
        yield f"opset {opset} (it reads {OPSETS[0]} to {OPSETS[-1]})", None
    for node in model.graph.all_nodes():
        if not node.domain:
            yield from ((f"{node.op_type}{detail}", node) for detail in _details(node))


def _details(node: ir.Node) -> Iterator[str]:
    op = node.op_type
    if op not in DTYPES:
        yield ""
        return
    subject = node.inputs[op == "Where"] if node.inputs else None
    if subject is not None and subject.dtype is not None and subject.dtype.name not in DTYPES[op]:
        yield f" on {subject.dtype.name.lower()}"
    for name, allowed in _ATTRIBUTES.get(op, {}).items():
        if name in node.attributes and node.attributes[name].value not in allowed:
            yield f" with {name}={node.attributes[name].value}"
    if op in ("MaxPool", "AveragePool", "LpPool"):
        if set(node.attributes.get_ints("dilations", [1])) != {1}:
            yield " with dilations"
        if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
            yield " with indices"
    if op == "GridSample" and subject is not None and len(subject.shape or "NCHW") != 4:
        yield " in other than two dimensions"
    if op.endswith("uantizeLinear") and (zero := _constant(node, 2)) is not None and zero.any():
        yield " with a zero point (quantize with symmetric=True)"


def beyond_limits(model: ir.Model) -> Iterator[tuple[str, ir.Node]]:
    """Find the nodes that its parser takes, and that may fail or be cut short in a call."""
    for node in model.graph.all_nodes():
        if node.op_type == "TopK" and not node.domain and not topk_fits(node):
            yield f"TopK (k from 1 to {LARGEST_K}, along one of the last four axes)", node
        if node.op_type == "NonMaxSuppression" and not node.domain and not _nms_fits(node):
            yield f"NonMaxSuppression ({MOST_BOXES} boxes, with a score threshold)", node


def topk_fits(node: ir.Node) -> bool:
    """Say whether a TopK keeps to TensorRT's limits at every call."""
    if WITHIN_LIMITS in node.metadata_props:
        return True
    given, shape = _constant(node, 1), node.inputs[0] and node.inputs[0].shape
    k = node.attributes.get_int("k", 0) if given is None else given.item()
    axis = node.attributes.get_int("axis", -1)
    return 0 < k <= LARGEST_K and (axis if axis < 0 else axis - len(shape or ())) >= -4


def _nms_fits(node: ir.Node) -> bool:
    _, scores, _, _, floor = (*node.inputs, None, None, None)[:5]
    shape = None if scores is None else scores.shape
    is_small = (
        shape is not None and shape.is_static() and math.prod(shape.numpy()[1:]) <= MOST_BOXES
    )
    return WITHIN_LIMITS in node.metadata_props or (is_small and floor is not None)


def _constant(node: ir.Node, index: int) -> Any:
    import onnx_ir as ir

    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
