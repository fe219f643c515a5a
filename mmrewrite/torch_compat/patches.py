"""Every function of torch and onnxscript that mmrewrite replaces, other than a rule's target.

`rewriters.interception.apply_patch` puts an entry in force, for one thread. docs/torch.md shows
this table.
"""

from __future__ import annotations

import enum
import itertools
import re

import torch

_DYNAMO = "torch._dynamo."
_EXPORTER = "torch.onnx._internal.exporter._core."
_NODE = "torch.fx.experimental.sym_node.SymNode."
_SHAPES = "torch.fx.experimental.symbolic_shapes."
_NON_STRICT = "torch._export.non_strict_utils._NonStrictTorchFunctionHandler.__torch_function__"
_NUMBERS = "torch.{SymInt,SymFloat,SymBool}."
_GETATTR = "tp_getattro_impl" if torch.__version__ >= "2.14.0a0" else "var_getattr"


def _expand(pattern: str) -> list[str]:
    parts = (part.split(",") for part in re.split("[{}]", pattern))
    return ["".join(choice) for choice in itertools.product(*parts)]


class Kind(enum.Enum):
    """What a patch does to its targets. Only a speed-up is optional."""

    REPLACES = "replaces a function"
    ADDS = "adds an attribute"
    KERNEL = "replaces an operator's composite kernel"
    SPEEDUP = "replaces a function with a faster one"


@enum.unique
class TorchPatch(enum.Enum):
    """A patch's dotted targets, its purpose and its kind. `a.{b,c}` stands for `a.b` and `a.c`."""

    def __init__(self, pattern: str, purpose: str, kind: Kind = Kind.REPLACES):
        self.pattern, self.purpose, self.kind = pattern, purpose, kind
        self.targets = _expand(pattern)

    # In a RewriterContext.
    ONNX_EXPORT = "torch.onnx.export", "apply the active rules in a user's own ONNX export"
    ONNX_STAGES = (
        _EXPORTER
        + "{export,_prepare_exported_program_for_export,_exported_program_to_onnx_program}",
        "add the rules' passes, decompositions and translations to that export",
    )
    ONNX_OPTIMIZER = "torch.onnx.ONNXProgram.optimize", "run only optimizations that keep results"

    # In a context that has a rule for a torch function.
    CAPTURE_ENTRIES = "torch.{compile,export.export}", "put off importing Dynamo until it is used"
    NON_STRICT_RULES = _NON_STRICT, "apply rules to indexing by a symbolic size"
    STRICT_RULES = (
        _DYNAMO + "convert_frame._fullgraph_capture_frame",
        "apply rules in strict export",
    )
    BRANCH_RULES = (
        _DYNAMO + "variables.higher_order_ops.TorchHigherOrderOperatorVariable.call_function",
        "apply rules in the branches of `torch.cond`",
    )
    BRANCH_MODES = (
        _DYNAMO + "side_effects.SideEffects.check_allowed_side_effect",
        "let such a branch enter a torch function mode",
    )
    PROPERTY_RULES = (
        _DYNAMO + "variables.tensor.TensorVariable." + _GETATTR,
        "apply rules to tensor properties under Dynamo",
    )

    # For operator rules and symbolic rules.
    CAPTURE_RULES = "torch.export.export", "apply capture rules only while a model is traced"
    FAKE_KERNELS = (
        "torch._subclasses.fake_tensor.FakeTensorMode._dispatch_impl",
        "take an operator's result shapes from its rule",
    )
    COMPOSITE_FAKE_KERNELS = (
        "torch._ops.OperatorBase.py_kernels",
        "do the same for a composite operator, before torch decomposes it",
        Kind.KERNEL,
    )
    SMALL_COUNTS = (
        "torch._library.fake_impl.FakeImplCtx.create_unbacked_symint",
        "let a custom operator such as `nms` give fewer than two results",
    )
    BROADCASTING = (
        "torch.{_subclasses.fake_impls.infer_size,_refs._broadcast_shapes}",
        "broadcast a dynamic size that is 1 in the example",
    )
    SEEDED_DRAWS = (
        "torch.fx.experimental.proxy_tensor.proxy_call",
        "record the numbers of a generator that the model seeds",
    )
    LINALG_CHECKS = (
        "torch._higher_order_ops.effects.has_effects",
        "let a decomposition drop the error checks of `torch.linalg`",
    )
    OPAQUE_FUNCTIONS = (
        "torch.autograd.Function.forward",
        "capture a subclass that has a symbolic as one operator",
    )
    FUNCTION_SYMBOLICS = (
        "torch.autograd.Function.symbolic",
        "give a subclass its rule's symbolic under the TorchScript exporter",
        Kind.ADDS,
    )
    OPERATOR_SYMBOLICS = (
        "torch.onnx._internal.torchscript_exporter.registration.SymbolicRegistry"
        ".get_function_group",
        "give an operator its rule's symbolic under the TorchScript exporter",
    )

    # During a capture.
    NODE_LINES = (
        "torch.fx.proxy.TracerBase._filter_traceback_frames",
        "record the line of a node that is made outside a `forward`",
    )
    GUARD_LINES = _SHAPES + "ShapeEnv._get_sloc", "record the model's line for each guard"
    GUARD_WATCH = _SHAPES + "ShapeEnv._log_guard", "find the branches and loops on sizes"
    LOOKAHEAD = "torch.{SymBool,Tensor}.__bool__", "find many graph breaks in one attempt"
    OPERATOR_WATCH = _NON_STRICT, "see which operators run inside the model's `try` blocks"
    NUMBER_TEXT = _NUMBERS + "{__repr__,__format__}", "keep symbols' names out of the model's text"
    NUMBER_TEMPLATES = (
        "torch.{SymInt.__int__,SymInt.__index__,SymFloat.__int__,SymFloat.__float__}",
        "let a log message format a size with `%` without specializing it",
    )
    NUMBER_HASH = "torch.SymInt.__hash__", "make hashing a data-dependent number a graph break"
    NUMBER_CLASS = _NUMBERS + "__getattribute__", "show a symbolic number's eager class"
    NUMBER_METHODS = (
        "torch.{SymInt,SymFloat}.{__array_ufunc__,__array_function__,astype,item,__divmod__,"
        "__rdivmod__,__format__,__deepcopy__}",
        "let NumPy, `divmod`, `deepcopy` and format strings take a symbolic number",
        Kind.ADDS,
    )
    NUMBER_ELEMENTS = (
        "torch.{SymInt,SymFloat}.__array_struct__",
        "notice NumPy making an array of symbolic numbers",
        Kind.ADDS,
    )
    FLAG_AS_FLOAT = "torch.SymBool.__float__", "let `float` take a symbolic bool", Kind.ADDS
    MIN_AND_MAX = (
        "torch._export.non_strict_utils._tensor_min_max",
        "make formulas of `min` and `max` on symbolic floats",
    )
    PAD_SEQUENCE = "torch.nn.utils.rnn.pad_sequence", "pad a list of dynamic length"
    BOTH_SIDES = (
        "torch.{SymBool,Tensor}.__bool__",
        "run both sides of a stateful model's branch, for a backend without If",
    )
    SUBGRAPH_PROMOTION = (
        "torch.onnx._internal.fx.passes.InsertTypePromotion._run",
        "keep a branch's condition in force while its types are promoted",
    )
    TRACED_SIZE_HASH = "torch.Tensor.__hash__", "notice a size used as a key under `jit.trace`"
    TRACED_GRAPH_DUMP = (
        "torch.onnx._internal.torchscript_exporter.utils.setup_onnx_logging",
        "keep a failed trace's graph off standard output",
    )

    # In `trace_module`.
    MODULE_CALLS = (
        "torch.nn.Module.{__call__,__getattr__,__setattr__}",
        "record submodule calls and attribute use in `trace_module`",
    )
    FUNCTION_CALLS = "torch.autograd.Function.forward", "record a subclass's calls there"

    # Speed-ups.
    SIZE_ARITHMETIC = (
        _NODE + "{add,sub,mul,int_floordiv,mod,and_,or_,sym_max,sym_min,eq,ne,ge,gt,le,lt}",
        "keep size formulas short, and cache them",
        Kind.SPEEDUP,
    )
    SIZE_ROUNDING = _NODE + "{ceil,floor,trunc}", "round ratios of sizes as integers", Kind.SPEEDUP
    DECOMPOSITION = (
        "torch.export.ExportedProgram.run_decompositions",
        "decompose node by node, without tracing the model twice more",
        Kind.SPEEDUP,
    )
    TYPE_PROMOTION = (
        "torch.onnx._internal.fx.passes.type_promotion._TypePromotionInterpreter.run_node",
        "promote types without running each node again",
        Kind.SPEEDUP,
    )
    REPEATED_AXES = (
        _SHAPES + "ShapeEnv.create_symbol",
        "give all the inputs that share an axis one symbol for it",
        Kind.SPEEDUP,
    )
    REPEATED_CALLS = (
        "torch.fx.experimental.proxy_tensor.proxy_call",
        "work out the result of each distinct operator call once",
        Kind.SPEEDUP,
    )
    REPEATED_STACKS = (
        "torch.fx.proxy.TracerBase.create_node",
        "format each distinct Python stack once",
        Kind.SPEEDUP,
    )
    REPEATED_TRANSLATIONS = (
        _EXPORTER + "_handle_call_function_node_with_lowering",
        "translate each distinct node once",
        Kind.SPEEDUP,
    )
    REPEATED_INFERENCE = (
        "onnxscript.optimizer._constant_folding.FoldConstantsPass._do_inference",
        "infer the shapes of each distinct ONNX node once",
        Kind.SPEEDUP,
    )
    FOLDED_WEIGHTS = (
        "onnxscript.rewriter.rules.common._fuse_batchnorm._FuseBatchNormBase._scale_weights",
        "fold batch norms while the file is written, without a copy of the weights",
        Kind.SPEEDUP,
    )
    TORCHLIB = (
        "onnxscript._framework_apis.torch_2_5.get_torchlib_ops",
        "list torch's ONNX translations without parsing their source",
        Kind.SPEEDUP,
    )
