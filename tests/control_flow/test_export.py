"""Each model is exported on its first input, and the file is compared with it on all of them."""

import copy
import dataclasses
import itertools

import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor

import mmrewrite
from mmrewrite.checking.divergence import run_program
from mmrewrite.config import parse_config
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.stages.capture import capture
from mmrewrite.deploy.stages.prepare import prepare_function

CASES = {}
N, T, HW = {0: "n"}, {1: "t"}, {2: "h", 3: "w"}
torch.manual_seed(0)
ROWS = [randn(3, 4) + 2, randn(5, 4) - 2, randn(1, 4), 0.01 * randn(7, 4), 30 * randn(2, 4)]
SEQUENCES = [randn(2, t, 4) for t in (5, 1, 2, 9, 16)]
IMAGES = [randn(1, 2, h, w) for h, w in ((8, 12), (9, 7), (6, 10), (13, 16), (20, 21))]
TOKENS = [tensor([[k, 2]]) for k in range(6)]


class Model(nn.Module):
    """Has layers for any case. `body` is its forward."""

    def __init__(self, body):
        super().__init__()
        torch.manual_seed(1)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.a, self.b, self.cell = nn.Linear(4, 4), nn.Linear(4, 4), nn.GRUCell(4, 4)
        self.conv, self.embed = nn.Conv2d(2, 2, 3, padding=1), nn.Embedding(6, 6)
        self.register_buffer("table", randn(6, 4))
        self.body, self.cache = body, None

    def forward(self, *inputs):
        return self.body(self, *inputs)


def case(inputs, axes, has, quick=False):
    """`has` lists control-flow operators that the file must have; with none, it has none."""

    def register(body):
        marks = [] if quick else [pytest.mark.slow]
        CASES[body.__name__] = pytest.param(body, inputs, axes, has, marks=marks, id=body.__name__)
        return body

    return register


# Branches on data


@case(ROWS, N, "If", quick=True)
def elif_chain(self, x):
    if x.mean() > 1:
        y = self.a(x)
    elif x.mean() < -1:
        y = self.b(x) + tensor([1.0, 2, 3, 4])
    else:
        y = x
    return y.tanh()


@case(ROWS, N, "If")
def early_exit(self, x):
    for depth, layer in enumerate(self.layers):
        x = layer(x)
        if x.softmax(-1).max() > 0.55:
            return x, depth
    return -x, -1


@case([*ROWS, tensor([[1, torch.nan, 0, torch.inf]])], N, "If")
def nan_guard(self, x):
    if torch.isnan(x).any() or not torch.isfinite(x).all():
        x = torch.nan_to_num(x, 0, 1, -1)
    return x * 2


@case(ROWS, N, "")
def assertions(self, x):
    assert (x.abs() < 1e6).all(), f"too large: {x.max()}"
    if x.isnan().any():
        raise ValueError("NaN")
    if x.shape[0] > 10**6:
        raise ValueError("too many")
    return x + 1


@case(ROWS, N, "If")
def item_and_conditional_expression(self, x):
    peak = x.abs().max().item()
    scale = 1 / peak if peak > 1 else 1.0
    return self.a(x * scale) if 0 < x.mean().item() < 1e3 else x


@case(ROWS, N, "If", quick=True)
def no_detections(self, x):
    found = x[x[:, 0] > 1]
    if found.numel() == 0:
        return {"boxes": x.new_zeros(0, 3), "best": x.new_zeros(())}
    order = found[:, 0].argsort(descending=True)
    return {"boxes": found[order, 1:], "best": found.max()}


@case(ROWS, N, "If")
def fall_back_to_best(self, x):
    keep = (x[:, 0] > 1).nonzero()[:, 0]
    if not len(keep):
        keep = x[:, 0].argmax()[None]
    return x[keep].amax(0), keep


@case(ROWS, N, "If")
def too_many(self, x):
    kept = x[x[:, 1] > -1]
    if kept.shape[0] > 2:
        kept = kept[kept[:, 0].topk(2).indices]
    return self.a(kept)


@case(ROWS, N, "If")
def other_shapes(self, x):
    y = torch.cat([x, x]) if x.sum() > 0 else x[:, :2]
    return y.sum(0), y.shape[0]


@case(ROWS, N, "If", quick=True)
def writes_in_place(self, x):
    y, count = x.clone(), tensor(0)
    first = y[0]
    if x.mean() > 0:
        y[:, 1] = 7
        count += 1
    else:
        y.mul_(-1)
    return y, first, count + 1


@case(ROWS, N, "If")
def appends_if_busy(self, x):
    parts, total = [], 0
    for index, layer in enumerate(self.layers):
        mine = x[:, :3].argmax(1) == index
        if mine.sum() > 0:
            parts.append(layer(x[mine]))
            total = total + parts[-1].sum(0)
    return torch.cat(parts), total / len(parts)


@case(ROWS, N, "If")
def chooses_a_layer(self, x):
    return self.layers[int(x[0, :3].argmax())](x)


@case(ROWS, N, "Loop If")
def busy_experts(self, x):
    route, y = x[:, :3].argmax(1), torch.zeros_like(x)
    for index in route.unique().tolist():
        rows = torch.where(route == index)[0]
        y.index_add_(0, rows, self.layers[index](x[rows]))
    return y


@case(ROWS, N, "If")
def none_or_tensor(self, x):
    bias = self.a(x) if x.mean() > 0 else None
    y = self.b(x)
    if bias is not None:
        y = y + bias
    return y


@dataclasses.dataclass
class Found:
    value: torch.Tensor
    hit: bool


@case(ROWS, N, "If")
def returns_objects(self, x):
    with torch.no_grad():
        if bool(x.min() > -1):
            return Found(x.min(), True)
    return Found(x.sum(), False)


def _normalized(x):
    norm = x.norm()
    if norm < 1:
        return x
    return x / norm


@case(ROWS, N, "If")
def calls_a_branching_helper(self, x):
    flag = x.sum() > 0
    return _normalized(self.a(x)) if flag else x


@case(ROWS, N, "If")
def any_of_a_generator(self, x):
    if any(t.abs().max() > 3 for t in (x, self.a(x))):
        return x.clamp(-1, 1)
    return x / max(x.abs().max(), 0.5)


# Loops on data


@case(ROWS, N, "Loop", quick=True)
def until_converged(self, x):
    z, steps = torch.zeros_like(x), 0
    while True:
        new = torch.tanh(0.3 * self.a(z) + x)
        steps += 1
        if (new - z).abs().max() < 1e-2 or steps >= 20:
            break
        z = new
    return new, steps


@case(ROWS, N, "Loop")
def bounded_iteration(self, x):
    root = x.abs() + 1
    for _ in range(100):
        previous, root = root, (root + x.abs() / root) / 2
        if torch.allclose(root, previous, atol=1e-2):
            break
    return root


@case(ROWS, N, "Loop")
def halves_in_place(self, x):
    y, count = x.clone(), tensor(0)
    while y.norm() > 1:
        y /= 2
        count += 1
    return y, count


@case(TOKENS, None, "Loop")
def greedy_decoding(self, tokens):
    for _ in range(8):
        logits = self.embed(tokens).cumsum(1)[:, -1] - self.embed(tokens[:, -1]) * 3
        token = logits.argmax(-1, keepdim=True)
        tokens = torch.cat([tokens, token], 1)
        if token.item() in (0, 5):
            break
    return tokens


@case(TOKENS, None, "Loop")
def collects_numbers(self, tokens):
    n, seen = tokens[0, 0].item() + 1, []
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        seen.append(n)
    return torch.tensor(seen, dtype=torch.int64)


@case(TOKENS, None, "Loop")
def repeats_as_told(self, tokens):
    y = self.table
    for _ in range(int(tokens[0, 0])):
        y = self.a(y)
    return y


@case([*ROWS, 3 * randn(20, 4)], N, "Loop If", quick=True)
def suppression(self, x):
    order, keep = x[:, 0].argsort(), []
    while order.numel() > 0:
        best = order[0]
        keep.append(best)
        if order.numel() == 1:
            break
        rest = order[1:]
        order = rest[(x[rest, 1] - x[best, 1]).abs() > 0.5]
    return torch.stack(keep)


@case(ROWS, N, "Loop If")
def may_take_no_step(self, x):
    kept = x[x[:, 0] > 1]
    while kept.sum() > 3:
        kept = torch.cat([kept[0, None], kept[1:]]) / 2
    return kept.amax(0) if len(kept) else x[0]


@case(ROWS, N, "Loop")
def per_class(self, x):
    labels = x.argmax(1)
    return torch.stack([x[labels == label].mean(0) for label in labels.unique()])


@case(ROWS, N, "Loop")
def endless_counter(self, x):
    for step in itertools.count(1):
        x = x * 0.5
        if x.abs().max() < 0.1:
            return x * step


@case(ROWS, N, "Loop If")
def first_match(self, x):
    for index, row in enumerate(x):
        if row[0] < 0:
            return row, index
    return x.mean(0), -1


@case(ROWS, N, "Loop", quick=True)
def suppresses_neighbours(self, x):
    order, keep = x[:, 0].argsort(descending=True), []
    while order.numel() > 0:
        keep.append(order[0])
        distance = (x[order[1:]] - x[order[0]]).norm(dim=1)
        order = order[1:][distance > 2]
    return torch.LongTensor(keep)


@case(ROWS, N, "If", quick=True)
def sizes_in_lists(self, x):
    best = x[range(len(x)), x.argmax(1)] * torch.Tensor([x.shape[0]])
    rest = x[list(range(0, x.shape[0], 2)), 1], torch.cat([x[:1]] * len(x))
    rest += (torch.LongTensor([x.shape[0]] * x.shape[0]), torch.tensor([0.5] * (len(x) - 3)))
    return best + 1 if 3 in x.argmax(1) else best, rest


# Loops over a dynamic length


@case(SEQUENCES, T, "Loop", quick=True)
def recurrent_cell(self, x):
    h, outputs = None, []
    for t in range(x.size(1)):
        h = self.cell(x[:, t], h)
        outputs.append(h)
    return torch.stack(outputs, dim=1) + x, h


@case(SEQUENCES, T, "Loop")
def fills_a_buffer(self, x):
    y, state = torch.zeros_like(x), 0
    for t in reversed(range(x.shape[1])):
        state = 0.9 * state + x[:, t]
        y[:, t] = state
    return y


@case(SEQUENCES, T, "Loop")
def reads_its_last(self, x):
    smooth = [x[:, 0]]
    for t in range(1, x.shape[1]):
        smooth.append(0.5 * smooth[-1] + x[:, t] - x[:, t - 1])
    return torch.stack(smooth, 1)


@case(SEQUENCES, T, "Loop")
def unbinds(self, x):
    state, ys = (x.new_zeros(2, 4), x.new_ones(2, 4)), []
    for step in x.unbind(1):
        state = (state[1] + step, self.a(state[0]).tanh())
        ys += [state[0].unsqueeze(1)]
    return torch.cat(ys, 1)


@case(SEQUENCES, T, "Loop")
def in_chunks(self, x):
    return torch.cat([self.a(x[:, i : i + 4]).softmax(1) for i in range(0, x.shape[1], 4)], 1)


@case(SEQUENCES, T, "Loop")
def splits(self, x):
    return sum(piece.amax(1) for piece in x.split(3, dim=1))


@case(ROWS, N, "Loop If")
def per_image(self, x):
    results = []
    for i in range(len(x)):
        kept = x[i][x[i] > 0]
        if kept.shape[0] == 0:
            continue
        results.append(torch.stack([torch.full_like(kept, i), kept / kept.max()], 1))
    return torch.cat(results) if results else x.new_zeros(0, 2)


@case(ROWS, N, "Loop")
def crops_to_lengths(self, x):
    lengths = (x > 0).sum(1).clamp(min=1)
    return torch.stack([row[:n].mean() for row, n in zip(x, lengths.tolist(), strict=True)])


@case(ROWS, N, "Loop")
def nested_loops(self, x):
    gram = x.new_zeros(len(x), len(x))
    for i in range(len(x)):
        for j in range(i + 1):
            gram[i, j] = x[i] @ x[j]
    return gram


@case(SEQUENCES, T, "Loop")
def first_step_differs(self, x):
    for t in range(x.shape[1]):
        if t == 0:  # noqa: SIM108
            h = x[:, 0]
        else:
            h = self.a(h) + x[:, t] / t
    return h


# Branches on sizes


@case(IMAGES, HW, "If", quick=True)
def pads_and_crops(self, x):
    h, w = x.shape[-2:]
    pad_h, pad_w = (4 - h % 4) % 4, (4 - w % 4) % 4
    if pad_h > 0 or pad_w > 0:
        x = F.pad(x, (0, pad_w, 0, pad_h), mode="replicate")
    y = F.pixel_unshuffle(self.conv(x), 4)
    return y


@case(IMAGES[1:], HW, "If")
def pads_if_odd(self, x):
    if x.shape[2] % 2 == 1:
        x = F.pad(x, (0, 0, 0, 1))
    if x.shape[3] % 2:
        x = x[..., :-1]
    return x[..., ::2, ::2] + x[..., 1::2, 1::2]


@case(IMAGES[1:], HW, "If")
def resizes_to_match(self, x):
    y = F.interpolate(F.max_pool2d(x, 2), scale_factor=2.0)
    if y.shape[2:] != x.shape[2:]:
        y = F.interpolate(y, size=x.shape[2:])
    return x + y


@case(IMAGES, HW, "If")
def pools_if_large(self, x):
    if max(x.shape[2:]) > 12:
        x = F.avg_pool2d(x, 2)
    return self.conv(x).flatten(2)


@case(IMAGES, HW, "If")
def landscape(self, x):
    is_tall = x.shape[2] > x.shape[3]
    if is_tall:
        x = x.transpose(2, 3)
    return self.conv(x)


@case(IMAGES, HW, "Loop")
def shrinks(self, x):
    while x.shape[-1] > 4:
        x = x[..., ::2]
    return x


@case(SEQUENCES, T, "If", quick=True)
def sliding_window(self, x):
    if x.shape[1] > 6:
        x = x[:, -6:]
    return x + self.table[: x.shape[1]]


@case(SEQUENCES, T, "If")
def pads_or_trims(self, x):
    t = x.shape[1]
    if t < 6:  # noqa: SIM108
        x = torch.cat([x, x.new_zeros(2, 6 - t, 4)], 1)
    else:
        x = x[:, :6]
    return x.view(2, 24) @ self.table.view(24)


@case(SEQUENCES, T, "If")
def mask_only_if_long(self, x):
    t, mask = x.shape[1], None
    if t > 6:
        mask = torch.ones(t, t, dtype=torch.bool).triu(-3)
    return F.scaled_dot_product_attention(x[None], x[None], x[None], mask)


@case(SEQUENCES, T, "If", quick=True)
def grows_its_cache(self, x):
    if self.cache is None or self.cache.shape[0] < x.shape[1]:
        self.cache = torch.arange(max(x.shape[1], 6)).float().sin()
    return x + self.cache[: x.shape[1], None]


@case(SEQUENCES, T, "")
def chooses_a_number(self, x):
    t = x.shape[1]
    extra = 0 if t % 4 == 0 else 4 - t % 4
    return F.pad(x, (0, 0, 0, extra)).view(2, -1, 16)


@case([*ROWS, randn(5001, 4)], N, "If")
def far_threshold(self, x):
    return self.a(x) if x.shape[0] > 5000 else self.b(x)


@case(ROWS, N, "If")
def single_row(self, x):
    if len(x) == 1:
        return x
    return (x - x.mean(0)) / x.std(0)


@case(ROWS, N, "If", quick=True)
def size_is_fixed_on_one_side(self, x):
    y = x.tanh()
    z = y if x.shape[0] == 1 else y - y.mean(0)
    return z, torch.ones_like(y).cumsum(0) + y.expand(2, -1, -1)


@case(SEQUENCES, T, "If Loop")
def chunks_if_long(self, x):
    if x.shape[1] <= 6:
        return self.a(x).cumsum(1)
    return torch.cat([self.a(part).cumsum(1) for part in torch.split(x, 6, 1)], dim=1)


# Windows from sizes, and gradients inside the model


@case(IMAGES, HW, "", quick=True)
def pools_by_size(self, x):
    h, w = x.shape[2:]
    parts = F.max_pool2d(x, (h // 2, w // 3), (h // 4, 2))
    return F.avg_pool2d(x, (h, w)), parts, F.avg_pool1d(x[0], w // 2), F.max_pool1d(x[0], w)


@case(ROWS, N, "", quick=True)
def takes_gradients(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        energy = self.b(F.softplus(self.a(x))).square() * x.sin().detach()
        (slope,) = torch.autograd.grad(energy, x, torch.ones_like(energy), create_graph=True)
    return energy, slope


@case(ROWS, N, "")
def takes_second_gradients(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.a(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope[:, 0].sum(), x)[0]


@case(ROWS, N, "")
def calls_backward(self, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        self.a(x).tanh().sum().backward()
    return x.grad


# Several of these at once


@case(ROWS, N, "Loop")
def halting(self, x):
    halted, total, out = (
        torch.zeros(len(x), dtype=torch.bool),
        x.new_zeros(len(x)),
        torch.zeros_like(x),
    )
    step = 0
    while not halted.all() and step < 6:
        x = self.a(x).tanh()
        p = x[:, 0].sigmoid() * ~halted
        total += p
        out[~halted] += x[~halted]
        halted |= total > 1
        step += 1
    return out, step


@case(ROWS, N, "Loop")
def farthest_points(self, x):
    chosen, distance = [0], torch.full((len(x),), 1e9)
    for _ in range(x.shape[0] // 2):
        distance = torch.minimum(distance, (x - x[chosen[-1]]).square().sum(1))
        chosen.append(distance.argmax().item())
    return x[chosen]


@case([tensor([1, 1, 0, 2, 2, 3]), tensor([0, 0]), tensor([3, 1, 1, 0, 1, 4, 4, 2])], N, "Loop If")
def collapses_repeats(self, ids):
    out, previous = [], -1
    for token in ids.tolist():
        if token != previous and token != 0:
            out.append(token)
        previous = token
    return torch.tensor(out, dtype=torch.long)


@case(ROWS, N, "Loop")
def splits_by_counts(self, x):
    counts = (x[:, 0] > 0).long() + 1
    rows = x.repeat_interleave(counts, 0)
    return torch.stack([part.sum(0) for part in rows.split(counts.tolist())])


@case(ROWS, N, "Loop")
def pads_ragged(self, x):
    parts = [row[: int((row > 0).sum()) + 1] for row in x]
    return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True)


@case(ROWS, N, "Loop")
def durations(self, x):
    n = (x[:, 0] > 0).long() + 1
    return torch.cat([x[i].expand(n[i].item(), -1) for i in range(x.size(0))])


@case(ROWS, N, "If")
def replaces_what_is_empty(self, x):
    kept = x[x[:, 0] > 1]
    if len(kept) == 0:
        kept = torch.zeros(1, 4)
    return self.a(kept).max(0).values


@case(IMAGES, HW, "Loop")
def tiles(self, x):
    out = torch.zeros_like(x)
    for i in range(0, x.shape[2], 4):
        for j in range(0, x.shape[3], 4):
            out[:, :, i : i + 4, j : j + 4] = self.conv(x[:, :, i : i + 4, j : j + 4])
    return out


@case(IMAGES, HW, "If")
def resizes_by_data(self, x):
    if x.mean() > 0:
        x = F.interpolate(x, scale_factor=2.0)
    return F.max_pool2d(self.conv(x), 2).flatten(1)


@case(SEQUENCES, T, "Loop")
def chunks_of_one(self, x):
    return torch.cat([self.a(p) * i for i, p in enumerate(x.chunk(x.size(1), dim=1))], 1)


@case(IMAGES, HW, "", quick=True)
def same_padding_by_branches(self, x):
    for _ in range(4):
        height, width = x.shape[2:]
        if height % 2 == 0:  # noqa: SIM108
            rows = 1
        else:
            rows = max(3 - height % 2, 0)
        columns = 1 if width % 2 == 0 else max(3 - width % 2, 0)
        x = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        x = F.conv2d(x, self.conv.weight, stride=2)
    return x


@case(SEQUENCES, T, "If")
def stride_by_size(self, x):
    k = 3 if x.shape[1] > 6 else 1
    return F.avg_pool1d(x.mT, k, k, ceil_mode=True)


@case(ROWS, N, "Loop")
def stacks_windows(self, x):
    starts = x.argmax(1).clamp(max=2)
    return torch.stack([x[i, s : s + 2] for i, s in enumerate(starts)]) * 2


def _leaves(value):
    value = dataclasses.astuple(value) if dataclasses.is_dataclass(value) else value
    return [torch.as_tensor(leaf).detach() for leaf in torch.utils._pytree.tree_leaves(value)]


@pytest.mark.parametrize(("body", "inputs", "axes", "has"), CASES.values())
@pytest.mark.every(2)
def test_file_follows_the_model(body, inputs, axes, has, tmp_path):
    model = Model(body).eval()
    if body is grows_its_cache:
        model(inputs[0])
    mmrewrite.export(model, (inputs[0],), work_dir=tmp_path, dynamic_axes=[axes], check=False)
    path, options = tmp_path / "end2end.onnx", onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for x in inputs:
        expected = _leaves(copy.deepcopy(model)(x.clone()))
        actual = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(_leaves(actual), expected, rtol=1e-4, atol=1e-4)
    operators = [node.op_type for node in ir.load(path).graph.all_nodes()]
    assert set(has.split()) <= set(operators)
    assert has or not {"If", "Loop"} & set(operators)


@pytest.mark.parametrize("name", ["writes_in_place", "recurrent_cell"])
def test_program_runs_in_pytorch(name):
    """Finding the stage at fault for a wrong file relies on this."""
    body, inputs, axes, _ = CASES[name].values
    model = Model(body).eval()
    config = parse_config(None, "onnxruntime")
    request = Request(model, mmrewrite.Inputs((inputs[0],), {}), config, [axes])
    program = capture(prepare_function(request)).capture.program
    for x in inputs:
        torch.testing.assert_close(_leaves(run_program(program, (x,))), _leaves(model(x)))
