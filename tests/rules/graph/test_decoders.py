"""A decoder's attention is fused however it is written, and stays right for any mask."""

import math

import onnx
import onnx_ir
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import mmrewrite
from mmrewrite import Axis

HEADS, GROUPS, SIZE, LONGEST = 4, 2, 32, 64
LOWEST = torch.finfo(torch.float32).min


def angles(positions, width):
    return positions[..., None] * 100 ** -(torch.arange(0, width, 2) / width)


# Rotary embeddings of (batch, heads, tokens, features), by positions (batch or 1, 1, tokens).
def by_halves(x, positions):
    turn = angles(positions, x.shape[-1]).repeat(1, 1, 1, 2)
    first, second = x.chunk(2, -1)
    return x * (turn.cos() * 1.2) + torch.cat([-second, first], -1) * (turn.sin() * 1.2)


def by_pairs(x, positions):
    turn, even, odd = angles(positions, SIZE), x[..., ::2], x[..., 1::2]
    cos, sin = turn.cos(), turn.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def by_complex_numbers(x, positions):
    turn = angles(positions, SIZE)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(turn), turn)).flatten(-2)


TURNS = angles(torch.arange(LONGEST), SIZE)
COS, SIN = TURNS.cos(), TURNS.sin()


def backwards_from_tables(x, positions):
    (first, second), cos, sin = x.chunk(2, -1), COS[positions], SIN[positions]
    return torch.cat([first * cos + second * sin, second * cos - first * sin], -1)


def in_part(x, positions):
    return torch.cat([by_halves(x[..., :16], positions), x[..., 16:]], -1)


def not_a_rotation(x, positions):
    turn = angles(positions, SIZE).repeat(1, 1, 1, 2)
    return x * turn.cos() + x.roll(SIZE // 2, -1) * turn.sin()


def interleaving(x):
    return x.repeat_interleave(HEADS // GROUPS, 1)


def expanding(x):
    batch, groups, tokens, size = x.shape
    return x[:, :, None].expand(-1, -1, HEADS // groups, -1, -1).reshape(batch, HEADS, tokens, size)


def causal(q, k, window=LONGEST):
    ones = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    past = k.shape[2] - q.shape[2]
    return ones.tril(past) & ~ones.tril(past - window)


TRIL = torch.ones(1, 1, LONGEST, LONGEST).tril()


def sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, causal(q, k) & keep, enable_gqa=True)


def windowed(q, k, v, keep):
    return F.scaled_dot_product_attention(q, expanding(k), expanding(v), causal(q, k, 3) & keep)


def is_causal(q, k, v, keep):
    return F.scaled_dot_product_attention(q, interleaving(k), interleaving(v), is_causal=True)


def from_buffer(q, k, v, keep):
    total = k.shape[2]
    scores = q @ interleaving(k).transpose(-2, -1) * (1 / math.sqrt(SIZE))
    scores = scores.masked_fill(TRIL[:, :, total - q.shape[2] : total, :total] == 0, -math.inf)
    return scores.softmax(-1) @ interleaving(v)


def filled_twice(q, k, v, keep):
    scores = torch.einsum("bhqd,bhkd->bhqk", q / 5, expanding(k))
    scores = scores.masked_fill(~causal(q, k), -1e9).masked_fill(~keep, -1e9)
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), expanding(v))


def capped(q, k, v, keep):
    scores = (q @ expanding(k).mT * 0.5 / 2).tanh() * 2
    scores = scores + torch.where(causal(q, k), 0, LOWEST) + (1 - keep.float()) * LOWEST
    return scores.softmax(-1) @ expanding(v)


def sloped(q, k, v, keep):
    slopes = torch.arange(HEADS)[:, None, None] * torch.arange(k.shape[2]) / 9
    bias = slopes.masked_fill(~(causal(q, k) & keep), -math.inf)
    return F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)


def in_groups(q, k, v, keep):
    scores = torch.einsum("bkgsd,bktd->bkgst", q.unflatten(1, (GROUPS, -1)), k) / 7
    scores = scores.masked_fill(~(causal(q, k) & keep[:, None]), LOWEST)
    return torch.einsum("bkgst,bktd->bskgd", scores.softmax(-1), v).flatten(2, 3).transpose(1, 2)


def by_bmm(q, k, v, keep):
    tokens, past = q.shape[2], k.shape[2] - q.shape[2]
    future = torch.full((tokens, tokens), -math.inf).triu(1)
    scores = q.flatten(0, 1).bmm(expanding(k).flatten(0, 1).mT)
    scores = (scores + torch.hstack([torch.zeros(tokens, past), future])) / 6
    return scores.softmax(-1).bmm(expanding(v).flatten(0, 1)).unflatten(0, (-1, HEADS))


def cut_from_padding(q, k, v, keep):
    mask = keep.float().expand(-1, -1, q.shape[2], -1).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask * keep > 0, enable_gqa=True)


def branching(q, k, v, keep):
    mask = causal(q, k) if q.shape[2] > 1 else None
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def with_prefix(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, causal(q, k) | ~keep, enable_gqa=True)


def one_ahead(q, k, v, keep):
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2] + 1)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def tiled(q, k, v, keep):
    k, v = (x.repeat(1, HEADS // GROUPS, 1, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, causal(q, k))


class Layers(nn.Module):
    """An attention of each kind, side by side. `axis` is that of the tokens in the cache."""

    def __init__(self, kinds, axis=2):
        super().__init__()
        self.kinds, self.axis = kinds, axis
        widths = [heads * SIZE for heads in (HEADS, GROUPS, GROUPS)]
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(8, n) for n in widths) for _ in kinds)

    def forward(self, x, mask=None, positions=None, past=()):
        start = past[0].shape[self.axis] if past else 0
        if positions is None:
            positions = torch.arange(start, start + x.shape[1])[None]
        keep = None if mask is None else mask.bool()[:, None, None]
        results, present = [], []
        for (rotate, attend), layers in zip(self.kinds, self.layers, strict=True):
            q, k, v = (layer(x).unflatten(2, (-1, SIZE)).transpose(1, 2) for layer in layers)
            if rotate:
                q, k = rotate(q, positions[:, None]), rotate(k, positions[:, None])
            if past:
                for new in (k, v):
                    both = past[len(present)], new.transpose(2, self.axis)
                    present.append(torch.cat(both, self.axis))
                k, v = (each.transpose(2, self.axis) for each in present[-2:])
            results.append(attend(q, k, v, keep).transpose(1, 2).flatten(2))
        return [*results, *present]

    def inputs(self, batch, tokens, past=None, masked=True):
        x = torch.randn(batch, tokens, 8) * 2
        mask = (torch.rand(batch, tokens + (past or 0)) > 0.3).long()
        mask[0, : (past or 0) + 1], mask[2:] = 0, 0
        given = {"x": x}
        if masked:
            given |= {"mask": mask, "positions": torch.randint(LONGEST, (batch, tokens))}
        if past is not None:
            cache = torch.randn(2 * len(self.kinds), batch, GROUPS, past, SIZE)
            given["past"] = [each.transpose(2, self.axis).contiguous() for each in cache]
        return given

    def axes(self, given):
        total = "past + tokens" if "past" in given else "tokens"
        axes = {"x": {0: "batch", 1: "tokens"}, "mask": {0: "batch", 1: total}}
        axes |= {"positions": axes["x"], "past": {0: "batch", self.axis: Axis("past", 0)}}
        return {name: axes[name] for name in given}


def exported(model, given, folder, **options):
    """Return the file's attention kernels and the rule's notes, having compared the numbers."""
    options = {"work_dir": folder, "dynamic_axes": model.axes(given), "check": False, **options}
    result = mmrewrite.export(model.eval(), (), given, **options)
    proto, run = onnx.load(result.files[0]), mmrewrite.load(folder)
    onnx.checker.check_model(proto)
    for batch, tokens, past in [(1, 1, 0), (3, 4, 0), (3, 1, 9), (3, 7, 40), (1, 5, 2)]:
        inputs = model.inputs(batch, tokens, past if "past" in given else None, "mask" in given)
        assert_close(run(**inputs), model(**inputs), atol=1e-4, rtol=1e-4)
    kernels = [node for node in proto.graph.node if node.op_type.endswith("Attention")]
    return kernels, (folder / "report.html").read_text()


def option(node, name):
    values = (onnx.helper.get_attribute_value(x) for x in node.attribute if x.name == name)
    return next(values, 0)


def test_attention_with_a_cache(tmp_path):
    model = Layers([(by_halves, windowed), (backwards_from_tables, capped), (None, with_prefix)])
    kernels, report = exported(model, model.inputs(2, 3, 5), tmp_path)
    assert [option(node, "do_rotary") for node in kernels] == [1, 1]
    assert (option(kernels[0], "local_window_size"), option(kernels[1], "softcap")) == (3, 2)
    assert [node.input[1] for node in kernels] == ["", ""]  # one product gives all three
    assert "its mask is not known to hide later tokens (1 of 3)" in report
    read = [name for node in onnx.load(tmp_path / "end2end.onnx").graph.node for name in node.input]
    assert all(read.count(past) == 1 for node in kernels for past in node.input[3:5])


def test_attention_without_a_cache(tmp_path):
    model = Layers([(by_pairs, is_causal), (not_a_rotation, from_buffer)])
    kernels, report = exported(model, model.inputs(2, 3, masked=False), tmp_path)
    assert [node.op_type for node in kernels] == ["GroupQueryAttention"] * 2
    assert [option(node, "rotary_interleaved") for node in kernels] == [1, 0]
    assert "left outside the fused attention where it is no rotation" in report


@pytest.mark.slow
@pytest.mark.parametrize("axis", [2, 1])
@pytest.mark.parametrize(
    ("rotate", "attend"),
    [
        (by_complex_numbers, from_buffer),
        (in_part, filled_twice),
        (by_pairs, sloped),
        (by_halves, in_groups),
        (by_halves, by_bmm),
        (by_pairs, cut_from_padding),
    ],
)
def test_other_spellings(rotate, attend, axis, tmp_path):
    model = Layers([(rotate, attend)], axis)
    (kernel,), _ = exported(model, model.inputs(2, 3, 5, attend is not from_buffer), tmp_path)
    assert option(kernel, "do_rotary") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attend", "settings", "reason"),
    [
        (one_ahead, {}, "not known to hide later tokens"),
        (tiled, {}, "its keys are not those of a cache"),
        (sdpa, {"runtime_version": "1.30"}, "needs ONNX Runtime 1.32"),
    ],
)
def test_near_misses(attend, settings, reason, tmp_path):
    model, cfg = Layers([(by_halves, attend)]), {"backend_config": settings}
    kernels, report = exported(model, model.inputs(2, 3, 5), tmp_path, cfg=cfg)
    assert not kernels and reason in report


@pytest.mark.slow
def test_a_branch_on_the_number_of_tokens(tmp_path):
    model = Layers([(by_halves, branching)])
    exported(model, model.inputs(2, 3, 5), tmp_path)
    nodes = onnx_ir.load(tmp_path / "end2end.onnx").graph.all_nodes()
    assert sum(node.op_type == "GroupQueryAttention" for node in nodes) == 2


@pytest.mark.slow
@pytest.mark.parametrize("attend", [sdpa, capped, filled_twice])
def test_the_check_passes(attend, tmp_path):
    model, ranges = Layers([(by_halves, attend)]), {"mask": (0, 1), "positions": (0, LONGEST)}
    kernels, _ = exported(model, model.inputs(2, 3, 5), tmp_path, check=True, value_ranges=ranges)
    assert len(kernels) == 1


SMALL = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
SMALL |= {"initializer_range": 0.2}
FAMILIES = {
    "gpt2": {},
    "qwen3": {},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {"sliding_window": 4, "attn_implementation": "eager"},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi": {"hidden_size": 128, "head_dim": 32},
    "phi3": {},
    "mistral": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 3},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_families_of_transformers(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    from mmrewrite.libraries.transformers.decoder import Decoder

    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    model = Decoder(transformers.AutoModelForCausalLM.from_config(config).eval())

    def call(batch, tokens, past):
        mask = (torch.rand(batch, past + tokens) > 0.3).long()
        mask[0, : past + 1] = 0
        return model.example(torch.randint(100, mask.shape), mask, past).kwargs

    axes = dict.fromkeys(("input_ids", "position_ids"), ("batch", "tokens"))
    axes = {name: dict(enumerate(names)) for name, names in axes.items()}
    axes["attention_mask"] = {0: "batch", 1: "past + tokens"}
    axes["past_key_values"] = {0: "batch", 2: Axis("past", 0)}
    result = mmrewrite.export(
        model, (), call(2, 3, 5), work_dir=tmp_path, dynamic_axes=axes, check=False
    )
    nodes = onnx.load(result.files[0]).graph.node
    rotates = [option(x, "do_rotary") for x in nodes if x.op_type == "GroupQueryAttention"]
    assert rotates == [family != "gpt2"] * 2
    for inputs in (call(1, 6, 0), call(3, 1, 9), call(3, 7, 20)):
        assert_close(mmrewrite.load(tmp_path)(**inputs), model(**inputs), atol=1e-4, rtol=1e-4)
