"""The `g` of a translation: it appends ONNX nodes to the graph that is being exported."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.builder.value import CURRENT, Value

if TYPE_CHECKING:
    from mmrewrite.rewriters.operator_call import OperatorCall

BASE_OPSET = 18  # the exporter converts from here to the opset that was asked for


class Builder:
    """Translates one call. `call` describes it, and `results` are its outputs without values.

    A complex tensor is a real one here, with a last axis of 2.
    """

    def __init__(self, call: OperatorCall, node: torch.fx.Node):
        from mmrewrite.torch_compat import torchlib

        self._torchlib = torchlib
        self._root = self.nodes = torchlib.recorded_nodes()
        self._names = (f"{node.name}__t{count}" for count in itertools.count())
        self._constants: dict[tuple[torch.dtype, str], Value] = {}
        self.call, self.cfg, self.backend, self.note = call, call.cfg, call.backend, call.note
        self.node, self.opset = node, torchlib.target_opset()
        result = node.meta.get("val")
        self.results: list[Any] = list(result) if isinstance(result, (list, tuple)) else [result]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the first result; of its parts, if it is complex."""
        return dtype_of(self.results[0])

    def op(
        self,
        op_type: str,
        *inputs: Value | None,
        dtype: torch.dtype | Sequence[torch.dtype] | None = None,
        ndim: int | Sequence[int] | None = None,
        version: int = BASE_OPSET,
        **attributes: Any,
    ) -> Any:
        """Add a node. Its output is like its first input, unless `dtype` or `ndim` is given.

        A list of dtypes makes a list of outputs. `op_type` may begin with `domain::`.
        """
        first = next((value for value in inputs if value is not None), None)
        dtype = dtype or (first.dtype if first is not None else self.dtype)
        ndim = ndim if ndim is not None else first.ndim if first is not None else 0
        dtypes = dtype if isinstance(dtype, Sequence) else [dtype]
        ranks = ndim if isinstance(ndim, Sequence) else [ndim] * len(dtypes)
        outputs = [self.fresh(*pair) for pair in zip(dtypes, ranks, strict=True)]
        given = {name: value for name, value in attributes.items() if value is not None}
        self._add(op_type, inputs, outputs, given, version)
        return outputs if isinstance(dtype, Sequence) else outputs[0]

    def _add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        outputs: list[Value],
        attributes: dict[str, Any],
        version: int,
    ) -> None:
        domain, _, op_type = op_type.rpartition("::")
        given = {name: self._attribute(value) for name, value in attributes.items()}
        self.nodes.append(
            ir.Node(
                domain,
                op_type,
                [None if value is None else value.onnx for value in inputs],
                ir.convenience.convert_attributes(given),
                outputs=[output.onnx for output in outputs],
                version=1 if domain and version == BASE_OPSET else version,
            )
        )

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return int(self._torchlib.onnx_dtype(value))
        if isinstance(value, torch.Tensor):
            return self._torchlib.onnx_tensor(value)
        return int(value) if isinstance(value, bool) else value

    def fresh(self, dtype: torch.dtype, ndim: int) -> Value:
        """Return a value that no node produces yet."""
        return Value(self._torchlib.new_value(next(self._names), dtype), dtype, (None,) * ndim)

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        """Return numbers, or a tensor, as a value that loop bodies can use too."""
        if isinstance(data, torch.Tensor):
            return self._constant(data.to(dtype or data.dtype))
        wide = torch.tensor(data, device="cpu")
        if wide.is_floating_point():
            wide = torch.tensor(data, dtype=torch.float64, device="cpu")
        key = (dtype or wide.dtype, repr(data))
        if key not in self._constants:
            self._constants[key] = self._constant(wide.to(key[0]))
        return self._constants[key]

    def _constant(self, tensor: torch.Tensor) -> Value:
        with self.adding_to(self._root):
            value: Value = self.op("Constant", dtype=tensor.dtype, value=tensor)
        value.dims = tuple(tensor.shape)
        return value

    @contextlib.contextmanager
    def adding_to(self, nodes: list[ir.Node]) -> Iterator[None]:
        """Within the block, operations on values append their nodes to `nodes`."""
        outer, self.nodes = self.nodes, nodes
        token = CURRENT.set(self)
        try:
            yield
        finally:
            CURRENT.reset(token)
            self.nodes = outer

    def subgraph(self, body: Any, inputs: Sequence[Value] = ()) -> tuple[ir.Graph, list[Value]]:
        """Record `body(*inputs)`, which returns values, as the graph of a Loop or an If."""
        nodes: list[ir.Node] = []
        with self.adding_to(nodes):
            outputs = [self.op("Identity", value) for value in body(*inputs)]
        return self._graph(inputs, outputs, nodes), outputs

    def _graph(
        self, inputs: Sequence[Value], outputs: list[Value], nodes: list[ir.Node]
    ) -> ir.Graph:
        for value in (*inputs, *outputs):
            value.onnx.shape = ir.Shape(value.dims)
        ends = ([value.onnx for value in values] for values in (inputs, outputs))
        return ir.Graph(*ends, nodes=nodes, name=next(self._names))

    def stock(self, *args: Any, op: Any = None, **kwargs: Any) -> Any:
        """Translate a call of `op`, by default the rule's own operator, as PyTorch would."""
        op = op or self.call.op
        translate = self._torchlib.stock_translation(op, self.opset)
        if translate is None:
            raise NotImplementedError(f"PyTorch has no ONNX translation of {op}.")
        if self.nodes is not self._root:
            raise NotImplementedError("g.stock can't be used inside a loop or a branch.")
        named = {name: self._raw(value) for name, value in kwargs.items() if value is not None}
        made = translate(*self._raw(args), **named)
        outputs = made if isinstance(made, Sequence) else [made]
        values = [
            Value(output, dtype_of(like), (None,) * rank_of(like))
            for output, like in zip(outputs, self.results, strict=False)
        ]
        return values if isinstance(made, Sequence) else values[0]

    def _raw(self, argument: Any) -> Any:
        if isinstance(argument, (list, tuple)):
            return [self._raw(item) for item in argument]
        if not isinstance(argument, Value):
            return self._torchlib.onnx_argument(argument)
        if argument.onnx.shape is None:  # torchlib reads the rank
            argument.onnx.shape = ir.Shape(argument.dims)
        return argument.onnx


def dtype_of(result: Any) -> torch.dtype:
    """Return the dtype that a traced tensor or number has in ONNX."""
    if isinstance(result, torch.Tensor):
        return result.dtype.to_real() if result.is_complex() else result.dtype
    if isinstance(result, (bool, torch.SymBool)):
        return torch.bool
    return torch.int64 if isinstance(result, (int, torch.SymInt)) else torch.float32


def rank_of(result: Any) -> int:
    return result.ndim if isinstance(result, torch.Tensor) else 0
