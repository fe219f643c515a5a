"""Rules round kernels of a runtime that lose precision."""

import pytest
import torch


@pytest.mark.parametrize("transform", [torch.fft.rfft, torch.fft.ifft, torch.fft.irfft])
def test_a_dynamic_length_stays_precise_when_long(agrees, transform):
    examples = [torch.randn(2, n) for n in (12, 2, 64, 3001)]
    examples.append(torch.zeros(2, 7))
    agrees(lambda x: transform(x, norm="ortho"), *examples, fires="transforms_in_float64")


def test_frames_whose_length_is_no_power_of_two(agrees):
    window = torch.hann_window(1200)
    examples = [torch.randn(1, 3000) / 20, torch.full((1, 3000), 0.01)]
    agrees(
        lambda x: torch.stft(x, 1200, window=window, return_complex=True),
        *examples,
        fires="transforms_in_float64",
    )


def test_a_power_of_two_is_left_alone(agrees):
    result = agrees(torch.fft.rfft, torch.randn(2, 256), torch.randn(3, 256))
    assert result.report.rules["transforms_in_float64"].status != "fired"


def test_sums_of_large_integers_are_exact(agrees):
    large = torch.tensor([[2**60 + 1, 3, -(2**54) - 1], [-(2**62), 2**53 + 1, 0]])
    examples = torch.arange(4).view(2, 2), large, large[:, :0]
    agrees(lambda k: (k.sum(1), k.sum()), *examples, fires="exact_integer_sums")
