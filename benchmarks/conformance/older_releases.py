"""What a default export gets right in ONNX Runtime 1.32, and 1.23 can't open or gets wrong.

judge.py older_releases.py --runtime-version 1.23.0
"""

import torch
from torch import nn, randint, randn


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Deformable(nn.Module):
    def __init__(self):
        from torchvision.ops import DeformConv2d

        super().__init__()
        self.shifts, self.conv = nn.Conv2d(4, 27, 3, padding=1), DeformConv2d(4, 6, 3, padding=1)

    def forward(self, x):
        offset, mask = self.shifts(x).split([18, 9], 1)
        return self.conv(x, 3 * offset, mask.sigmoid())


def modulated_deform_conv():
    inputs = [(randn(1, 4, 8, 8),), (randn(1, 4, 5, 11),)]
    return Deformable().eval(), inputs, [{2: "h", 3: "w"}]


def at_fixed_size(function, make):
    return lambda: (Function(function), [(make(),), (make(),)], None)


def on_no_rows(function):
    """Apply `function` to the rows that pass a test, and on the second input none does."""
    inputs = [(randn(4, 5).abs(),), (-randn(4, 5).abs(),)]
    return lambda: (Function(lambda x: function(x[x[:, 0] > 0])), inputs, None)


CASES = {
    "modulated_deform_conv": modulated_deform_conv,
    "int32_tril": at_fixed_size(torch.tril, lambda: randint(2**31, (4, 4), dtype=torch.int32)),
    "float64_cos": at_fixed_size(torch.cos, lambda: 1e9 * randn(9, dtype=torch.float64)),
    "float64_gram": at_fixed_size(lambda x: x.T @ x, lambda: randn(4, 3).double()),
    "float64_silu": at_fixed_size(nn.functional.silu, lambda: randn(9).double()),
    "uint8_maximum": at_fixed_size(lambda x: x.maximum(x.T), lambda: randint(256, (4, 4)).byte()),
    "irfft": at_fixed_size(lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), lambda: randn(2, 6, 8)),
    "sum_of_no_rows": on_no_rows(lambda x: (x.sum(-1), x.argmax(-1))),
    "topk_of_no_rows": on_no_rows(lambda x: x.topk(2)),
}
