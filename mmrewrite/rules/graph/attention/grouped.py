"""A decoder's attention, with its cache and rotary embedding  ->  GroupQueryAttention

The kernel appends to the cache where it lies, reads a key once for all the heads that share it,
and skips the future and what is outside a window. It gets the model's own mask and tables too, so
it gives the model's result for any padding and any positions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import (
    add_initializer,
    insert,
    insert_many,
    operands,
    sizes_of,
    substitute,
)
from mmrewrite.onnx.releases import Limits
from mmrewrite.rules.graph import CONTRIB, runs_on_cpu
from mmrewrite.rules.graph.attention.decoders import Decoder
from mmrewrite.rules.graph.attention.masks import ABSORBING, row_factor
from mmrewrite.rules.graph.attention.matching import HIDING, Declined, hand_over
from mmrewrite.rules.graph.attention.products import HEADS_FIRST, Operand
from mmrewrite.rules.graph.attention.rotary import Table

T = TypeVar("T")

OPERATOR = "GroupQueryAttention"
# Before this release there is no `query_seqlens`. Without it, the kernel refuses a batch that adds
# several tokens to a cache, and reads only the first position of a prompt.
_CACHE_SINCE = "1.32"
_LOWEST = float(np.finfo(np.float32).min)


def require_kernel(decoder: Decoder, cfg: object) -> None:
    """Decline if the runtime that the config names can't run the kernel."""
    if not runs_on_cpu(cfg):
        raise Declined(f"only the CPU has {OPERATOR} in float32, and other providers are named")
    is_recent = Limits.in_config(cfg).allow(f"{CONTRIB}::{OPERATOR}", since=_CACHE_SINCE)
    if decoder.key.past and not is_recent:
        raise Declined(f"it has a cache, for which the kernel needs ONNX Runtime {_CACHE_SINCE}")


@dataclass(frozen=True)
class _Lengths:
    """Tensors of one int64 each."""

    batch: ir.Value
    tokens: ir.Value
    total: ir.Value


class GroupedWriter:
    """Writes the kernels of one graph. What they share, such as the mask, is computed once."""

    def __init__(self, model: ir.Model, graph: ir.Graph):
        self._model = model
        self._order = {node: index for index, node in enumerate(graph)}
        self._shared: dict[Hashable, Any] = {}

    def write(self, decoder: Decoder) -> None:
        found, key, value, rotary = decoder.found, decoder.key, decoder.value, decoder.rotary
        self._anchor, self._add = found.last, functools.partial(insert, found.last)
        size, has_cache = decoder.size, key.past is not None
        query = decoder.query.joined(found.last, decoder.heads * size)
        new = [each.new.joined(found.last, decoder.groups * size) for each in (key, value)]
        pasts = [each.past.transposed(found.last) if each.past else None for each in (key, value)]
        sizes = *decoder.query.sizes[::2], key.past and key.past.sizes[2]
        lengths = self._once(sizes, lambda: self._lengths(query, pasts[0]))
        last_keys, total, counts = self._once(lengths, lambda: self._counts(lengths))
        bias, kernel_bias = self._once(
            (found.scores.masking, found.rank, lengths), lambda: self._bias(decoder, lengths)
        )
        inputs = [query, *new, *pasts, last_keys, total, *self._rotation(decoder, lengths)]
        inputs += [kernel_bias, self._sinks(decoder), *[None] * 4, counts if has_cache else None]
        options: dict[str, float] = {"num_heads": decoder.heads, "kv_num_heads": decoder.groups}
        options["scale"] = found.scores.scale
        if found.scores.cap:
            options["softcap"] = found.scores.cap
        if has_cache and decoder.mask.window:
            options["local_window_size"] = decoder.mask.window
        if rotary:
            options |= {"do_rotary": 1, "rotary_interleaved": int(rotary.interleaved)}
        fused, *presents = insert_many(found.last, 3, OPERATOR, *inputs, domain=CONTRIB, **options)
        result = found.last.outputs[0]
        if decoder.mask.empty_rows == "spread":
            fused = self._with_empty_rows(decoder, fused, presents[1], bias, lengths)
        elif decoder.mask.explains_factor and (factor := row_factor(found)):
            result = factor[0].outputs[0]
        for heads, present in zip((key, value), presents, strict=True):
            if heads.present and heads.present.value.producer() in self._order:
                self._replace_present(heads.present, present)
        hand_over(found, result, fused, decoder.heads, size)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result

    def _lengths(self, query: ir.Value, past: ir.Value | None) -> _Lengths:
        batch, tokens = (self._add("Shape", query, start=axis, end=axis + 1) for axis in (0, 1))
        if past is None:
            return _Lengths(batch, tokens, tokens)
        cached = self._add("Shape", past, start=2, end=3)
        return _Lengths(batch, tokens, self._add("Add", cached, tokens))

    def _counts(self, lengths: _Lengths) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Padding counts as tokens, since it may lie anywhere. The mask hides it."""
        add = self._add
        last = add("Expand", add("Sub", lengths.total, [1]), lengths.batch)
        counts = last, add("Squeeze", lengths.total), add("Expand", lengths.tokens, lengths.batch)
        a, b, c = (add("Cast", each, to=int(ir.DataType.INT32)) for each in counts)
        return a, b, c

    def _bias(self, decoder: Decoder, lengths: _Lengths) -> tuple[Any, ir.Value | None]:
        """Return what the mask makes of scores of zero, and that as the kernel should add it."""
        add, scores = self._add, decoder.found.scores
        if not scores.steps:
            return None, None
        bias: Any = None
        for node, index in scores.steps:
            inputs: list[Any] = operands(node)
            inputs[index] = bias or 0.0
            is_mask = node.op_type == "Add" and bias is None
            bias = inputs[1 - index] if is_mask else add(node.op_type, *inputs)
        whole = decoder.key.present or decoder.key.new
        rank, sizes = decoder.found.rank, sizes_of(bias) or []
        if rank != 4 or sizes[2:] != [decoder.query.sizes[2], *whole.sizes[2:3]]:
            shape = add("Concat", [1] * (rank - 2), lengths.tokens, lengths.total, axis=0)
            bias = add("Expand", bias, shape)
        if rank != 4:
            bias = add("Squeeze" if rank == 5 else "Unsqueeze", bias, [1])
        if max(scores.fills, default=_LOWEST) <= ABSORBING:
            return bias, bias
        return bias, add("Where", add("Greater", bias, HIDING), bias, _LOWEST)

    def _sinks(self, decoder: Decoder) -> ir.Value | None:
        """A sink between hidden and real scores takes the weight of a row that sees nothing."""
        if decoder.mask.empty_rows != "zeroed":
            return None
        sinks = np.full(decoder.heads, ABSORBING, np.float32)
        return self._once(decoder.heads, lambda: add_initializer(self._model, "sinks", sinks))

    def _rotation(self, decoder: Decoder, lengths: _Lengths) -> list[ir.Value | None]:
        """Return the tables with a row for each of the call's tokens, and the rows' numbers."""
        if (rotary := decoder.rotary) is None:
            return [None] * 3
        cos, sin = (
            self._once((each, lengths), functools.partial(self._table, each, lengths))
            for each in (rotary.cos, rotary.sin)
        )
        if decoder.key.past is None:
            return [cos, sin, None]
        has_batch = rotary.cos.has_batch
        return [cos, sin, self._once((has_batch, lengths), lambda: self._rows(has_batch, lengths))]

    def _table(self, table: Table, lengths: _Lengths) -> ir.Value:
        add, (start, stop, step) = self._add, table.columns
        rows = add("Reshape", table.value, [-1, table.width])
        if (start, stop, step) != (0, table.width, 1):
            rows = add("Slice", rows, [start], [stop], [1], [step])
        rows = rows if table.sign > 0 else add("Neg", rows)
        # The kernel wants as many rows as there are keys, though it reads only those named.
        pads = self._once(("pads", lengths), lambda: add("Pad", lengths.total, [2, 1]))
        return add("Pad", rows, pads)

    def _rows(self, has_batch: bool, lengths: _Lengths) -> ir.Value:
        add = self._add
        count = add("Mul", lengths.batch, lengths.tokens) if has_batch else lengths.tokens
        zero, one = (add("Constant", value_int=number) for number in (0, 1))
        numbers = add("Range", zero, add("Squeeze", count), one)
        shape = add("Concat", lengths.batch, lengths.tokens, axis=0)
        return add("Reshape" if has_batch else "Expand", numbers, shape)

    def _replace_present(self, old: Operand, present: ir.Value) -> None:
        """Nodes before the kernel keep the old value. Most were the attention's own, and go."""
        present = Operand(present, tuple(map(old.perm.index, range(4)))).transposed(self._anchor)
        end = self._order[self._anchor]
        early = [use for use in old.value.uses() if self._order.get(use.node, -1) <= end]
        substitute(old.value, present)
        for node, index in early:
            node.replace_input_with(index, old.value)

    def _with_empty_rows(
        self, decoder: Decoder, fused: ir.Value, values: ir.Value, bias: ir.Value, lengths: _Lengths
    ) -> ir.Value:
        """A row that sees nothing is softmax(mask) @ v, over later tokens too."""
        limit = decoder.mask.limit
        empty, any_empty = self._once((bias, limit), lambda: self._empty_rows(bias, limit))
        mended, kept = (ir.node("Identity", [fused]) for _ in range(2))
        branches: dict[str, Any] = {
            name: ir.Graph([], node.outputs, nodes=[node], name=name)
            for name, node in (("then_branch", mended), ("else_branch", kept))
        }
        add, heads = functools.partial(insert, mended), decoder.heads
        weights = add("Softmax", bias, axis=-1)
        if decoder.found.clears_nan:
            weights = add("Where", add("IsNaN", weights), 0.0, weights)
        values = add("Slice", values, [0], lengths.total, [2])
        values = add("Gather", values, [n * decoder.groups // heads for n in range(heads)], axis=1)
        spread = add("Transpose", add("MatMul", weights, values), perm=HEADS_FIRST)
        split = add("Reshape", fused, [0, 0, heads, decoder.size])
        chosen = add("Where", add("Transpose", empty, perm=HEADS_FIRST), spread, split)
        mended.replace_input_with(0, add("Reshape", chosen, [0, 0, heads * decoder.size]))
        mended.outputs[0].dtype = kept.outputs[0].dtype = ir.DataType.FLOAT
        return self._add("If", any_empty, **branches)

    def _empty_rows(self, bias: ir.Value, limit: float) -> tuple[ir.Value, ir.Value]:
        add = self._add
        if self._model.opset_imports[""] < 18:
            best = add("ReduceMax", bias, axes=[3])
        else:
            best = add("ReduceMax", bias, [3])
        worst = add("ReduceMin", best, keepdims=0)
        return add("LessOrEqual", best, limit), add("LessOrEqual", worst, limit)
