"""`--model softclip:WIDTH`."""

from torch import nn

from mmrewrite import ConfigError
from mmrewrite.plugins import SourcedModel, register_model_source

from .operator import softclip


class Clipped(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return softclip(self.linear(x), 0.5)


@register_model_source("softclip")
def build(request):
    if not request.name.isdigit():
        raise ConfigError(f"Give a width, as in softclip:8, not {request.name!r}.")
    return SourcedModel(Clipped(int(request.name)), example=[f"2x{request.name}"])
