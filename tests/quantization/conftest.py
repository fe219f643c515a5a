import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), _norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, groups=2), _norm(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


def _norm(width):
    norm = nn.BatchNorm2d(width)
    for values in (norm.running_var, norm.weight.data):
        values.uniform_(0.5, 2)
    for values in (norm.running_mean, norm.bias.data):
        values.normal_(0, 0.2)
    return norm


@pytest.fixture
def residual_net():
    torch.manual_seed(0)
    stem = [nn.Conv2d(3, 8, 3), _norm(8), nn.ReLU(), nn.MaxPool2d(2)]
    tail = [nn.Conv2d(8, 8, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    return nn.Sequential(*stem, Block(8), Block(8), *tail).eval()


@pytest.fixture
def images():
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(2, 3, 12, 12, generator=generator),) for _ in range(8)]


class Outliers(nn.Module):
    """One input channel of `wide` is huge, and so is one row of the input of `tall`."""

    def __init__(self):
        super().__init__()
        self.plain, self.wide, self.tall = (nn.Linear(32, 32) for _ in range(3))
        self.register_buffer("channels", torch.tensor([300.0] + [1.0] * 31))
        self.wide.weight.data /= self.channels

    def forward(self, x):
        x = self.wide(self.plain(x) * self.channels)
        rows = 1 + 200 * (torch.arange(x.shape[1]) == 0)[:, None]
        return self.tall(x * rows) / rows


@pytest.fixture
def outlier_net():
    torch.manual_seed(0)
    return Outliers().eval()


@pytest.fixture
def sequences():
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(2, 16, 32, generator=generator),) for _ in range(12)]
