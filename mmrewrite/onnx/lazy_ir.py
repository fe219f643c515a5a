"""The parts of `onnx_ir` that rules use. Declaring a rule must not import ONNX, which is slow."""
# ruff: noqa: F401, I001

from typing import TYPE_CHECKING

from mmrewrite.core.lazy import import_on_use

if TYPE_CHECKING:
    from onnx_ir import AttrInt64, DataType, Graph, Model, Node, Shape, TensorType, Value
    from onnx_ir import LazyTensor, SymbolicDim
    from onnx_ir import convenience, node, tape, tensor, tensor_adapters, to_proto
    from onnx_ir import load, save
    from onnx_ir.passes.common import CommonSubexpressionEliminationPass, NameFixPass
    from onnx_ir.passes.common import DeduplicateInitializersPass, RemoveUnusedNodesPass
    from onnx_ir.passes.common import ShapeInferencePass

import_on_use(globals())
