"""Ways in which people write models, from bug reports and from GitHub. See judge.py."""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F
from torch import rand, randint, randn, tensor

B = {0: "batch"}
N = {0: "n"}
HW = {2: "h", 3: "w"}
BT = {0: "batch", 1: "time"}
BHW = {0: "batch", 2: "h", 3: "w"}


def _seed():
    torch.manual_seed(0)


def _each(*shapes):
    """One single-input tuple of normal noise per shape."""
    return [(randn(*s),) for s in shapes]


class ScriptedInner(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 6, 3, padding=1)

    def forward(self, x):
        y = torch.relu(self.conv(x))
        return y.reshape(y.size(0), 2, 3, y.size(2)).mean(2)


class ScriptedOuter(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = torch.jit.script(ScriptedInner().eval())
        self.head = nn.Conv1d(2, 3, 1)

    def forward(self, x):
        return self.head(self.front(x))


def scripted_submodule():
    """An eager model whose front end is a torch.jit.script-ed module."""
    _seed()
    return ScriptedOuter().eval(), _each((2, 4, 9), (3, 4, 14), (1, 4, 5)), [{0: "batch", 2: "t"}]


def dynamic_quantized_linear():
    """An MLP after eager-mode quantize_dynamic."""
    _seed()
    net = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    net = torch.ao.quantization.quantize_dynamic(net, {nn.Linear}, dtype=torch.qint8)
    return net, _each((3, 8), (5, 8), (1, 8)), [B]


def qat_fake_quantized():
    """A quantization-aware-trained model, with its FakeQuantize modules and frozen observers."""
    _seed()
    ao = torch.ao.quantization
    model = nn.Sequential(ao.QuantStub(), nn.Conv2d(3, 4, 3), nn.ReLU(), ao.DeQuantStub())
    model.qconfig = ao.get_default_qat_qconfig("x86")
    model = ao.prepare_qat(model.train())
    model(randn(8, 3, 8, 8))
    model.apply(ao.disable_observer)
    return model.eval(), _each((2, 3, 6, 6), (3, 3, 6, 6), (1, 3, 6, 6)), [B]


class Saliency(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU())
        self.head = nn.Sequential(
            nn.Conv2d(6, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)
        )
        self.slope = None

    def keep(self, grad):
        self.slope = grad

    def forward(self, image):
        with torch.enable_grad():
            maps = self.features(image)
            maps.register_hook(self.keep)
            logits = self.head(maps)
            logits.max(1).values.sum().backward()
        heat = (self.slope.mean((2, 3), keepdim=True) * maps).sum(1)
        return logits.detach(), heat.detach()


def grad_cam_hook():
    """Grad-CAM in forward: a tensor hook catches the gradient that backward() sends."""
    _seed()
    return Saliency().eval(), _each((2, 3, 8, 8), (3, 3, 8, 8), (1, 3, 8, 8)), [B]


class WindowedFlex(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 96)

    def forward(self, x):
        from torch.nn.attention.flex_attention import flex_attention

        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)

        def by_distance(score, batch, head, row, col):
            return torch.where(col <= row, score - 0.1 * (head + 1) * (row - col), -math.inf)

        return flex_attention(q, k, v, score_mod=by_distance).transpose(1, 2).flatten(2)


def flex_attention_bias():
    """Causal attention with a distance bias, through flex_attention's score_mod."""
    _seed()
    model = WindowedFlex().eval().requires_grad_(False)
    return model, _each((2, 6, 8), (3, 9, 8), (1, 4, 8)), [BT]


class JaggedBags(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(5, 4)

    def forward(self, values, offsets):
        bags = torch.nested.nested_tensor_from_jagged(values, offsets)
        return F.relu(self.proj(bags)).sum(dim=1)


def jagged_nested_tensor():
    """Builds a jagged nested tensor from values and offsets, projects it and sums each bag."""
    _seed()
    cuts = ([0, 2, 7, 9], [0, 1, 4, 6, 12], [0, 3, 5])
    return JaggedBags().eval(), [(randn(c[-1], 5), tensor(c)) for c in cuts], [N, {0: "bags"}]


class BeamDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(7, 8), nn.GRUCell(8, 8), nn.Linear(8, 7)
        self.out.weight.data *= 6

    def forward(self, memory):
        state = memory.mean(0, keepdim=True)
        beams, scores = torch.ones(1, 1, dtype=torch.long), torch.zeros(1)
        done = []
        for _ in range(memory.size(0)):
            state = self.cell(self.embed(beams[:, -1]), state)
            total = scores[:, None] + self.out(state).log_softmax(-1)
            scores, flat = total.flatten().topk(3)
            parent, word = flat // 7, flat % 7
            beams, state = torch.cat([beams[parent], word[:, None]], 1), state[parent]
            for k in range(3):
                if word[k] == 0:
                    done.append((scores[k].item() / beams.size(1), beams[k]))
            alive = word != 0
            beams, state, scores = beams[alive], state[alive], scores[alive]
            if len(done) >= 3:
                break
        if not done:
            return beams[0]
        return max(done, key=lambda pair: pair[0])[1]


def beam_search_finished():
    """Beam search that keeps finished hypotheses in a list of (score, tokens) pairs."""
    _seed()
    return BeamDecoder().eval(), [(2 * randn(t, 8),) for t in (5, 8, 3, 6)], [N]


class Transducer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.joint = nn.Embedding(5, 6), nn.LSTM(6, 6), nn.Linear(6, 5)

    def forward(self, frames):
        words, state, last = [], None, 0
        for frame in frames:
            emitted = 0
            while emitted < 2:
                guess, after = self.rnn(self.embed(torch.tensor([[last]])), state)
                word = int(self.joint(torch.tanh(frame + guess[0, 0])).argmax())
                if word == 0:
                    break
                words.append(word)
                state, last, emitted = after, word, emitted + 1
        return torch.tensor(words, dtype=torch.long)


def transducer_greedy():
    """Greedy RNN-T decoding: an inner loop per frame, and an LSTM state that starts as None."""
    _seed()
    return Transducer().eval(), [(2 * randn(t, 6),) for t in (6, 11, 3)], [N]


class Padded:
    def __init__(self, pixels, mask):
        self.pixels, self.mask = pixels, mask


def _pad_together(images):
    size = [max(sizes) for sizes in zip(*[image.shape for image in images], strict=False)]
    pixels = images[0].new_zeros([len(images), *size])
    mask = torch.ones(len(images), *size[1:], dtype=torch.bool)
    for image, slot, hole in zip(images, pixels, mask, strict=False):
        slot[:, : image.shape[1], : image.shape[2]].copy_(image)
        hole[: image.shape[1], : image.shape[2]] = False
    return Padded(pixels, mask)


class PairBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, 2, 1)

    def forward(self, first, second):
        batch = _pad_together([first, second])
        maps = self.conv(batch.pixels)
        mask = F.interpolate(batch.mask[None].float(), size=maps.shape[-2:])[0].bool()
        return maps, (~mask).cumsum(1)


def padded_image_list():
    """Pads images of different sizes into one batch by writing through iterated views."""
    _seed()
    sizes = (((8, 12), (10, 6)), ((14, 7), (9, 11)), ((6, 6), (6, 6)))
    args = [(randn(3, *a), randn(3, *b)) for a, b in sizes]
    return PairBackbone().eval(), args, [{1: "h0", 2: "w0"}, {1: "h1", 2: "w1"}]


class ClampedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(5, 4)

    def forward(self, x):
        self.mix.weight.data.clamp_(-0.2, 0.2)
        return self.mix(x)


def weight_clamped_in_forward():
    """Clamps a layer's weight.data in place at the start of each call."""
    _seed()
    return ClampedWeights().eval(), _each((2, 5), (5, 5), (1, 5)), [B]


class ChannelsLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 6, 3), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(F.silu(self.conv(x)).mean((2, 3)))


def channels_last_model():
    """Weights and example in channels_last format; later inputs are in either format."""
    _seed()
    last = torch.channels_last
    args = [(randn(2, 3, 7, 9).to(memory_format=f),) for f in (last, torch.contiguous_format, last)]
    return ChannelsLast().eval().to(memory_format=last), args, None


class Prosody(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(4, 5, batch_first=True, bidirectional=True), nn.Linear(10, 1)

    def forward(self, x):
        return self.out(self.rnn(x)[0])


def lstm_dynamic_length():
    """A bidirectional LSTM over a dynamic length (reported for ExecuTorch, which needs a max)."""
    _seed()
    return Prosody().eval(), _each((1, 6, 4), (1, 11, 4), (1, 3, 4)), [{1: "time"}]


class DualPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.across = nn.GRU(6, 3, batch_first=True, bidirectional=True)
        self.along = nn.GRU(6, 6, batch_first=True)
        self.norm = nn.LayerNorm([5, 6])

    def forward(self, x, state):
        b, c, t, f = x.shape
        x = x.permute(0, 2, 3, 1)
        x = x + self.norm(self.across(x.reshape(b * t, f, c))[0].reshape(b, t, f, c))
        y, state = self.along(x.transpose(1, 2).reshape(b * f, t, c), state)
        return (x + y.reshape(b, f, t, c).transpose(1, 2)).permute(0, 3, 1, 2), state


def dual_path_gru():
    """A dual-path GRU that folds frequency into the batch, with a state (reported for ncnn)."""
    _seed()
    return DualPath().eval(), [(randn(1, 6, 3, 5), randn(1, 5, 6)) for _ in range(3)], None


class FrameChange(nn.Module):
    def forward(self, before, after):
        return ((after - before) > 30).float().mean(1)


def uint8_wraparound():
    """Subtracts uint8 frames, which wraps round in PyTorch (reported for OpenVINO)."""
    _seed()
    args = [tuple(randint(256, (2, b, 3, 5, 5), dtype=torch.uint8)) for b in (2, 3, 1)]
    return FrameChange().eval(), args, [B, B]


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def letterbox():
    """Python's min of two ratios of sizes."""

    def fit(x):
        h, w = x.shape[2:]
        ratio = min(32 / h, 32 / w)
        new_h, new_w = round(h * ratio), round(w * ratio)
        y = F.interpolate(x, (new_h, new_w), mode="bilinear")
        return F.pad(y, (0, 32 - new_w, 0, 32 - new_h))

    _seed()
    return Fn(fit), _each((1, 3, 20, 30), (1, 3, 40, 25), (1, 3, 50, 90), (1, 3, 33, 33)), [HW]


def floor_from_item():
    """Python's max of a number from .item() and a float."""

    def weigh(x):
        weight = torch.exp(-(torch.arange(8.0) ** 2) / 4)
        return x * weight.clamp(min=max(weight.min().item(), 1e-3))

    _seed()
    return Fn(weigh), _each((2, 8), (2, 8)), None


def resize_camera_frame():
    """torchvision's v2 resize of a uint8 frame whose channels came last."""
    from torchvision.transforms.v2.functional import resize

    _seed()
    sizes = (20, 30), (40, 25), (33, 33)
    frames = [(randint(256, (*size, 3), dtype=torch.uint8),) for size in sizes]
    nearly = Fn(lambda frame: resize(frame.permute(2, 0, 1), [16, 16]).float() + 1000)  # to 1 level
    return nearly, frames, [{0: "h", 1: "w"}]


class ExpectedDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = torch.arange(5.0).view(1, 5, 1)

    def forward(self, x):
        return (x.softmax(1) * self.levels.data).sum(1)


def reads_data_attribute():
    """`.data` of a tensor attribute: the commonest refusal among modules from GitHub."""
    _seed()
    return ExpectedDepth(), _each((2, 5, 3), (4, 5, 3)), [B]


class CastsItsRouter(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(4, 3)

    def forward(self, x):
        self.router = self.router.to(torch.float32)
        return self.router(x).softmax(-1)


def casts_a_submodule():
    """Module.to() inside forward."""
    _seed()
    return CastsItsRouter().eval(), _each((2, 4), (5, 4)), [B]


def clamp_tensor_and_number():
    """One bound is an integer, the other a float."""
    _seed()
    return Fn(lambda x: torch.clamp(x * 100 + x.abs(), 5, 80.0)), _each((2, 4), (3, 4)), [B]


def nearest_by_fraction():
    """Nearest resizing by a factor that float32 doesn't hold."""
    _seed()
    return (
        Fn(lambda x: F.interpolate(x, scale_factor=1.1)),
        _each((1, 1, 32), (1, 1, 45)),
        [{2: "n"}],
    )


def causal_unless_one_token():
    """A flag that follows a size."""

    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=q.shape[2] > 1)

    _seed()
    inputs = [(randn(1, 1, n, 4), randn(1, 1, n, 4)) for n in (4, 6, 1)]
    return Fn(attend), inputs, [{2: "n"}, {2: "n"}]


def append_in_nested_branches():
    """A list that grows under two conditions."""

    def collect(x):
        found = [x * 3]
        if x.sum() > 0 and x[0] > 1:
            found.append(x + 1)
        return torch.stack(found)

    _seed()
    return Fn(collect), [(randn(3),), (rand(3) + 3,), (rand(3) - 3,)], None


class Anchored(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.strides = nn.Conv2d(3, 2, 3, 2, 1), tensor([8.0, 16.0])

    def forward(self, x):
        y = self.conv(x)
        rows, cols = (torch.arange(n).type_as(y) + 0.5 for n in y.shape[2:])
        y = (y + torch.stack(torch.meshgrid(rows, cols, indexing="ij"))).flatten(2)
        return y * y.new_full((1, y.shape[2]), self.strides[0])


def anchor_grid():
    """A YOLO head's grid and stride, which are constants at a fixed size. For ncnn."""
    _seed()
    return Anchored().eval(), _each((1, 3, 16, 24), (1, 3, 16, 24)), None


CASES = {
    name: case
    for name, case in list(globals().items())
    if name[0] != "_" and type(case).__name__ == "function" and case.__module__ == __name__
}
