"""Models that keep state, in each of the ways that people write it. All take (batch, time, 4)."""

import collections
import dataclasses

import torch
from torch import nn


class Buffers(nn.Module):
    """One is written in place and one is reassigned. `last` is never read."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("tail", torch.zeros(1, 4, 2))
        self.register_buffer("total", torch.ones(4), persistent=False)
        self.last, self.log = None, []

    def forward(self, x):
        joined = torch.cat([self.tail, x.transpose(1, 2)], -1)
        self.tail.copy_(joined[..., -2:])
        self.total = 0.5 * self.total + x.mean((0, 1))
        self.last = joined
        self.log.append(x)
        return self.conv(joined).transpose(1, 2) + self.total


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.lstm = nn.GRU(4, 4, batch_first=True), nn.LSTM(4, 4, batch_first=True)
        self.h = self.pair = None

    def forward(self, x):
        x, self.h = self.gru(x, self.h)
        x, self.pair = self.lstm(x, self.pair)
        return x


class Attention(nn.Module):
    """A cache that starts as None and grows, up to `window` if there is one, and an offset."""

    def __init__(self, window=None):
        super().__init__()
        self.qkv, self.window = nn.Linear(4, 12), window
        self.keys = self.values = None
        self.position = 0

    def forward(self, x):
        steps = torch.arange(self.position, self.position + x.shape[1])
        q, k, v = self.qkv(x + torch.sin(steps * 0.1)[:, None]).chunk(3, -1)
        if self.keys is not None:
            k, v = torch.cat([self.keys, k], 1), torch.cat([self.values, v], 1)
        self.keys, self.values = (t[:, -self.window :] if self.window else t for t in (k, v))
        self.position += x.shape[1]
        return (q @ k.transpose(1, 2)).softmax(-1) @ v


class Masked(nn.Module):
    """The offset must equal the cache's length."""

    def __init__(self):
        super().__init__()
        self.cache, self.length = torch.empty(0), 0

    def forward(self, x):
        self.cache = torch.cat([self.cache, x], 1)
        rows = torch.arange(x.shape[1])[:, None] + self.length
        self.length += x.shape[1]
        scores = x @ self.cache.transpose(1, 2)
        return scores.masked_fill(torch.arange(self.length) > rows, -1e4).softmax(-1) @ self.cache


class Table(nn.Module):
    """An offset into a table, and into a cache of fixed size."""

    def __init__(self):
        super().__init__()
        self.table, self.offset = nn.Parameter(torch.randn(96, 4)), 0
        self.register_buffer("cache", torch.zeros(1, 96, 4))

    def forward(self, x):
        end = self.offset + x.shape[1]
        self.cache[:, self.offset : end] = x + self.table[self.offset : end]
        self.offset = end
        return x + self.cache[:, :end].mean(1, keepdim=True)


class Ring(nn.Module):
    """Writes at an index that wraps, and through `.data`."""

    def __init__(self):
        super().__init__()
        self.table, self.offset = torch.randn(80, 4), 0
        self.register_buffer("ring", torch.zeros(5, 4))
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        self.ring.data[self.offset] = x.mean((0, 1))
        self.average.data = 0.5 * self.average + self.ring.sum(0)
        self.offset = (self.offset + 1) % 5
        return x + self.table[self.offset : self.offset + x.shape[1]] + self.average


class Peak(nn.Module):
    """None is like zeros on positive inputs only."""

    def __init__(self):
        super().__init__()
        self.peak = None

    def forward(self, x):
        top = x.amax(1, keepdim=True)
        self.peak = top if self.peak is None else torch.maximum(self.peak, top)
        return x - self.peak


class FirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mean = True, torch.zeros(4)

    def forward(self, x):
        if self.first:
            self.mean, self.first = x.mean((0, 1)), False
        self.mean = self.mean.lerp(x.mean((0, 1)), 0.25)
        return x - self.mean


class Numbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.gain, self.level, self.sum = 0, 1.0, 0, 0

    def forward(self, x):
        self.step = (self.step + 1) % 7
        self.gain *= 0.99
        self.level = 0.5 * self.level + 0.5 * x.abs().mean().item()
        self.sum = self.sum + x.mean((0, 1))
        return x * self.gain + self.step + self.level + self.sum


@dataclasses.dataclass(slots=True)
class Slots:
    total: torch.Tensor


class Helper:
    def __init__(self):
        self.seen = None

    def update(self, value):
        self.seen = value if self.seen is None else self.seen + value
        return self.seen


Pair = collections.namedtuple("Pair", "left right")


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.table = [torch.zeros(4), None], {}
        self.pair, self.fixed = Pair(torch.zeros(4), torch.ones(4)), (torch.zeros(4),)
        self.line = collections.deque([torch.zeros(4)] * 2, maxlen=2)
        self.helper, self.slots = Helper(), Slots(torch.zeros(4))

    def forward(self, x):
        mean = x.mean((0, 1))
        before = self.line[0] + self.table.get("last", 0) + self.items[0] + self.pair.left
        self.items[:] = mean + (0 if self.items[1] is None else self.items[1]), mean * 2
        self.table["last"], self.pair = mean * 3, Pair(self.pair.right, mean)
        self.line.append(mean)
        self.fixed[0].add_(mean)
        self.slots.total = self.slots.total - mean / 2
        return x + before + self.helper.update(mean) + self.fixed[0] + self.slots.total


class Window(nn.Module):
    """A deque that fills up."""

    def __init__(self):
        super().__init__()
        self.frames = collections.deque(maxlen=3)

    def forward(self, x):
        self.frames.append(x.mean(1))
        return x + torch.stack(list(self.frames)).mean(0)[:, None]


class Previous(nn.Module):
    """Keeps the whole of the last chunk, in an attribute that is absent at first."""

    def forward(self, x):
        before = self.chunk.mean(1, keepdim=True) if hasattr(self, "chunk") else x[:, :1]
        self.chunk = x
        return x - before


class Restarts(nn.Module):
    """Starts over where the batch changes."""

    def __init__(self):
        super().__init__()
        self.h = None

    def forward(self, x):
        if self.h is None or self.h.shape[0] != x.shape[0]:
            self.h = x.new_zeros(x.shape[0], 1, 4)
        self.h = torch.tanh(self.h + x.mean(1, keepdim=True))
        return x + self.h


class Frames(nn.Module):
    """Keeps what doesn't fill a frame of three steps."""

    def __init__(self):
        super().__init__()
        self.rest = torch.zeros(1, 0, 4)

    def forward(self, x):
        x = torch.cat([self.rest, x], 1)
        used = x.shape[1] // 3 * 3
        self.rest = x[:, used:]
        return x[:, :used] * 2


class Latches(nn.Module):
    """No stream of the export is long or loud enough to change `gain`, `alarm` or `count`."""

    def __init__(self):
        super().__init__()
        self.step, self.gain, self.alarm = 0, 1.0, False
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        self.step += 1
        if self.step == 400:
            self.gain = 0.5
        if x.max() > 1e6:
            self.alarm = True
            self.count += 1
        return (-x if self.alarm else x) * self.gain + self.count


class Branches(nn.Module):
    """Branches on a counter, on a running maximum and on a flag in a buffer."""

    def __init__(self):
        super().__init__()
        self.calls, self.best = 0, float("-inf")
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("started", torch.tensor(False))

    def forward(self, x):
        if not self.started:
            self.total.copy_(x.mean((0, 1)))
            self.started.fill_(True)
        self.calls += 1
        if self.calls % 3 == 0:
            self.total.zero_()
        self.total += x.sum((0, 1))
        if (mean := x.mean().item()) > self.best:
            self.best = mean
        return x * self.best + (self.total if self.calls % 3 == 0 else -self.total)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Attention(5), Recurrent()])

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return {"y": x, "position": self.layers[0].position}
