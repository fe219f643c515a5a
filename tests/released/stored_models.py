"""The models behind data/. Their weights need no random generator, so any torch makes the same."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from mmrewrite import mark

OFFSETS = {"scores": torch.tensor([0.5, -0.25, 0.0])}


def wave(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).mul(1.7).sin().view(shape)


def filled(model):
    for weight in model.parameters():
        weight.data = wave(*weight.shape) / 2
    return model.eval()


def image(batch=1, height=6):
    return wave(batch, 2, height, 5)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU())
        self.head = nn.Conv2d(4, 3, 1)
        filled(self)

    def forward(self, image):
        features = self.body(image)
        return {"scores": self.score(features), "features": features}

    @mark("score", inputs=["features"], outputs=["scores"])
    def score(self, features):
        return self.head(features).sigmoid()


class Accumulator(nn.Module):
    def forward(self, total, x):
        return total.add_(x), total * 2


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, pair):
        return self.linear(pair.left @ pair.right.mT @ pair.right)


class Traceable(nn.Module):
    """Its trace has each kind of node and of source that a pickle can hold."""

    def __init__(self):
        super().__init__()
        self.mixers = nn.ModuleList([Mixer()])
        filled(self)

    def forward(self, x, batch, scale=2):
        left, right = (x * scale).chunk(2, 1)
        left.relu_()
        scores = self.mixers[0](SimpleNamespace(left=left, right=right + batch["shift"]))
        if x.shape[0] > 1:
            scores = scores + OFFSETS["scores"] + torch.from_numpy(np.ones(3, "float32"))
        return {"scores": scores.view(x.shape[0], -1), "best": (scores.argmax(1), None)}


def traceable_arguments(rows):
    return wave(rows, 8), {"shift": wave(4)}


class Gram(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        filled(self)

    def forward(self, x):
        return torch.matmul(self.linear(x), x.mT)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)
        filled(self)

    def forward(self, x):
        return self.conv(x) + x
