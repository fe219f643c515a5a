"""Tell whether an attention is a decoder's, and take it apart into what the fused kernel needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from mmrewrite.onnx import lazy_ir as ir
from mmrewrite.onnx.graphs import attribute, find_nodes, operands
from mmrewrite.onnx.samples import NotSampled, Sample, symbols_in
from mmrewrite.rules.graph.attention.heads import Heads, cached_length, earliest, read_heads
from mmrewrite.rules.graph.attention.masks import Case, Leaves, Mask, read_mask, row_factor
from mmrewrite.rules.graph.attention.matching import Attention, Declined
from mmrewrite.rules.graph.attention.products import Operand
from mmrewrite.rules.graph.attention.rotary import Rotary, find_rotary

_HEAD_STEP = 8
# Numbers of new and of cached tokens at which masks are worked out. The first must be possible.
_LENGTHS = [(3, 5), (1, 6), (1, 0), (4, 0), (9, 7), (2, 28), (40, 20), (300, 700)]
_LENGTHS += [(1, 5_000), (2, 10_000), (1, 20_000), (2, 50_000)]


class NotADecoder(Declined):
    """Declined, for attention that has no cache and is not known to hide the future."""


@dataclass
class Decoder:
    """One attention, in the kernel's terms. `groups` is the number of key and value heads."""

    found: Attention
    query: Operand
    key: Heads
    value: Heads
    heads: int
    groups: int
    size: int
    mask: Mask
    rotary: Rotary | None = None


class DecoderReader:
    """Reads the attentions of one model. A mask that they share is studied once."""

    def __init__(self, model: ir.Model, note: Callable[[str], None]):
        self._note, opset = note, model.opset_imports[""]
        self._symbols = sorted(symbols_in(n for x in model.graph.inputs for n in x.shape or ()))
        self._sample = functools.cache(lambda symbols: Sample(dict(symbols), opset))
        self._conditions = {
            attribute(node, name): (node, name == "then_branch")
            for node in find_nodes(model, "If")
            for name in node.attributes
        }
        self._main = model.graph
        self._masks: dict[Hashable, Mask | Declined] = {}

    def read(self, found: Attention) -> Decoder:
        """Raise `Declined` unless the kernel can do it."""
        past, mask = cached_length(found.key), None
        try:
            cases = self._cases(found, past)
            mask = self._mask(found, cases)
            return self._decoder(found, *cases[0], mask)
        except (Declined, NotSampled) as reason:
            raise (Declined if mask or past is not None else NotADecoder)(reason) from None

    def _cases(self, found: Attention, past: int | ir.SymbolicDim | None) -> list[Case]:
        """Return samples at each of `_LENGTHS`, with the shape that the scores have there."""
        shape = found.query.value.shape
        if shape is None or len(shape) != 4 or (past is None and not found.scores.steps):
            raise Declined("its sizes are not known")
        batch, heads, tokens, _ = (shape[axis] for axis in found.query.perm)
        sizes = ir.Shape([batch, heads, tokens, past or 0])
        of_batch, of_tokens, of_past = (symbols_in([size]) for size in (batch, tokens, past or 0))
        cases: dict[tuple[int, ...], Sample] = {}
        for new, old in _LENGTHS:
            old *= past is not None
            numbers = dict.fromkeys(self._symbols, new + old) | dict.fromkeys(of_batch, 2)
            numbers |= dict.fromkeys(of_tokens, new) | dict.fromkeys(of_past, old)
            sample = self._sample(tuple(numbers.items()))
            if (known := sample.sizes(sizes)) is None:
                raise Declined("its sizes are not known")
            # The first case tells layouts apart, so no size in it may be 1 by chance.
            varying = [known[0]] * bool(of_batch) + [known[3]] * bool(of_past)
            varying += [known[2]] * (bool(of_tokens) and found.last.graph is self._main)
            is_telling = bool(cases) or min(varying, default=2) > 1
            if is_telling and min(known[:3]) > 0 and self._may_run(found.last.graph, sample):
                cases.setdefault((*known[:3], known[2] + known[3]), sample)
        if not cases:
            raise Declined("it is inside a loop, or doesn't run at the sizes that were tried")
        return [(sample, shape) for shape, sample in cases.items()]

    def _may_run(self, graph: object, sample: Sample) -> bool:
        """Whether a sample's sizes can lead into a graph, as one new token does past `if n > 1`."""
        if graph not in self._conditions:
            return graph is self._main
        node, side = self._conditions[graph]
        condition = operands(node)[0]
        may_hold = Leaves().has_data(condition) or bool(sample.evaluate(condition)) is side
        return may_hold and self._may_run(node.graph, sample)

    def _mask(self, found: Attention, cases: list[Case]) -> Mask:
        factor = row_factor(found)
        key = found.scores.masking, found.rank, factor and factor[1], *(shape for _, shape in cases)
        if key not in self._masks:
            try:
                self._masks[key] = read_mask(found, cases)
            except Declined as reason:
                self._masks[key] = reason
        if isinstance(mask := self._masks[key], Declined):
            raise mask
        return mask

    def _decoder(
        self, found: Attention, sample: Sample, scores: tuple[int, ...], mask: Mask
    ) -> Decoder:
        query = earliest(sample, found.query)
        key, value = read_heads(sample, found.key), read_heads(sample, found.value)
        sizes, new = query.sizes, key.new.sizes
        if not sizes or not new or not all(isinstance(n, int) for n in sizes[1::2] + new[1::2]):
            raise Declined("the number or size of its heads is not fixed")
        cached = [each.past and each.past.sizes for each in (key, value)]
        if new != value.new.sizes or cached[0] != cached[1] or sizes[3] != new[3]:
            raise Declined("its keys and values differ in shape")
        whole = key.present or key.new
        if sizes[::2] != new[::2] or sample.shape(whole.value)[whole.perm[2]] != scores[3]:
            raise Declined("its keys are not those of a cache and then of the query's own tokens")
        if sizes[3] % _HEAD_STEP or not sizes[3]:
            raise Declined(f"the size of its heads is not a multiple of {_HEAD_STEP}")
        decoder = Decoder(found, query, key, value, sizes[1], new[1], sizes[3], mask)
        try:
            if rotary := find_rotary(sample, query, key.new):
                if rotary.cos.has_batch and key.past is None:
                    raise Declined("there is no cache, and each row has its own positions")
                decoder.query, key.new, decoder.rotary = rotary.query, rotary.key, rotary
        except (Declined, NotSampled) as reason:
            self._note(f"A rotary embedding was left outside the fused attention where {reason}.")
        return decoder
