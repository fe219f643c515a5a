import pytest
import torch
from torch import nn, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*backward hook")
IMAGES = [(2, 2, 8, 9), (3, 2, 11, 12), (1, 2, 13, 10)]


class GradCam(nn.Module):
    def __init__(self, means):
        super().__init__()
        self.features, self.means, self.slope = nn.Conv2d(2, 3, 1), means, None
        self.head = nn.Sequential(nn.SiLU(means == "tensor hook"), nn.Conv2d(3, 2, 3), nn.ReLU())
        if means.startswith("register"):
            getattr(self.features, means)(lambda module, before, after: self.keep(after[0]))
            getattr(self.head[2], means)(lambda module, before, after: (before[0].clamp(min=0),))

    def keep(self, slope):
        self.slope = slope

    def forward(self, x):
        with torch.enable_grad():
            maps = self.features(x)
            if self.means == "retain_grad":
                maps.retain_grad()
            elif self.means == "tensor hook":
                maps.register_hook(lambda slope: slope * 2)
                maps.register_hook(lambda slope: slope * 5).remove()
                maps.register_hook(self.keep)
            self.head(maps).sin().sum().backward()
        return maps.detach(), maps.grad if self.means == "retain_grad" else self.slope


@pytest.mark.parametrize(
    "means", ["tensor hook", "retain_grad", "register_full_backward_hook", "register_backward_hook"]
)
def test_gradients_through_hooks(agrees, means):
    agrees(GradCam(means), *map(randn, IMAGES), fires="backward_in_graph convolution_slopes")


def test_a_gradient_for_a_tensor_and_for_one_made_from_it(agrees):
    def slopes(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            hidden = x.sin()
            return torch.autograd.grad((hidden * x).sum(), [x, hidden])

    agrees(slopes, randn(3), randn(5))


class Gate(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(context, scale, x, y):
        result = (x * y).round()
        context.save_for_backward(x, result)
        context.scale = scale
        return result, x > 0

    @staticmethod
    def backward(context, slope, _):
        x, result = context.saved_tensors
        return None, slope * context.scale + result, slope * x


def test_a_functions_own_backward_is_used(agrees):
    def slopes(x, y):
        with torch.enable_grad():
            x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
            Gate.apply(3, x.sin(), y)[0].cos().sum().backward()
        return x.grad, y.grad

    agrees(slopes, *((randn(n, 2), randn(2)) for n in (3, 5)), fires="custom_backward_in_graph")


class Slopes(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.layer(x).sin().sum(), [x, *self.layer.parameters()])


@pytest.mark.parametrize(
    ("layer", "rule"),
    [
        (nn.Conv2d(2, 4, (3, 2), 2, 1, (1, 2), groups=2), "convolution_slopes"),
        (nn.Conv2d(2, 4, (2, 3), 1, 1, (1, 2), groups=2), "convolution_slopes"),
        (nn.ConvTranspose2d(2, 4, 2, 2, 1, 1, groups=2), "convolution_slopes"),
        (nn.MaxPool2d(3, 2, 1), "slope_to_winners"),
        (nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False), "slope_over_windows"),
        (nn.AdaptiveAvgPool2d(3), "slope_over_bins"),
    ],
)
def test_backward_operators(agrees, layer, rule):
    agrees(Slopes(layer), *map(randn, IMAGES), fires=rule, atol=1e-4)
