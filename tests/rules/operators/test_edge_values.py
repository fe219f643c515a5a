"""Empty selections, awkward ratios, large integers and ties, in both runtimes that read ONNX."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

import mmrewrite

# Not importorskip, which would load its telemetry.
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="no openvino")
in_both = pytest.mark.parametrize(
    "backend", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)]
)
TOP = 2**31 - 1


@in_both
def test_reductions_of_nothing(agrees, backend):
    def reduce(x, keep):
        rows = x[keep]
        whole = [rows.any(), rows.all(), rows.sum(), rows.prod(), rows.mean(), rows.norm()]
        along = [rows.any(0), rows.mean(0, True), rows.mean(1), rows.logsumexp(0), rows.var(0)]
        return whole, along, rows.count_nonzero(0), rows.cumsum(0), rows.unique(return_counts=True)

    masks = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    examples = [(torch.randn(3, 2), keep) for keep in masks]
    agrees(reduce, *examples, fires="any_of_nothing mean_of_nothing", backend=backend)


def test_a_mean_that_has_elements_at_every_size_stays_one_node(agrees):
    result = agrees(lambda x: x.mean((1, 2)), torch.randn(2, 3, 4), torch.randn(2, 1, 5))
    assert not result.report.rules["mean_of_nothing"].calls


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("onnxruntime", torch.float32),
        ("onnxruntime", torch.float64),
        pytest.param("openvino", torch.float32, marks=needs_openvino),
    ],
)
def test_nearest_picks_pytorchs_elements(agrees, backend, dtype):
    def resize(x, like):
        line, image = x[None, None], x[None, None, None]
        n, results = like.shape[0], []
        for mode in ("nearest", "nearest-exact"):
            results += [F.interpolate(line, n, mode=mode), F.interpolate(image, (2, n), mode=mode)]
            results += [F.interpolate(line, None, factor, mode) for factor in (0.7, 1.05, 2)]
        return results

    sizes = [(8, 16), (2, 41), (2, 47), (2, 82), (2, 141), (14, 46), (90, 3), (170, 74), (26, 22)]
    examples = [(torch.arange(n, dtype=dtype), torch.zeros(count)) for n, count in sizes]
    agrees(resize, *examples, fires="resample", rtol=0, atol=0, backend=backend)


@in_both
def test_integer_powers(agrees, backend):
    def powers(x, n):
        return x**n, x.to(torch.int8) ** n, x**0, (x * 181) ** 2, (x % 3 - 1) ** (n * 13 - 20), 2**n

    examples = [(torch.randint(-21, 22, (k,)), torch.randint(0, 8, (k,))) for k in (3, 99)]
    agrees(powers, *examples, fires="integer_power", backend=backend)


def test_large_integers_keep_their_last_digits(agrees):
    large = torch.tensor([2**62 + 1, -(2**62) - 1])

    def whole(n):
        return n.relu(), n.round(), n.floor(), n.ceil(), n.trunc()

    agrees(whole, torch.arange(2), large, fires="keep_whole_numbers")


@needs_openvino
def test_openvino_finds_nan_in_a_product(agrees, edges):
    def clean(x, y, scores):
        return (x * y).nan_to_num(0, 1, -1), (x + y).isnan(), scores.softmax(0).nan_to_num()

    examples = [(edges(n), edges(n), torch.randn(n)) for n in (5, 200)]
    agrees(clean, *examples, fires="compare_with_itself", backend="openvino")


@needs_openvino
def test_openvino_keeps_the_digits_of_a_small_erf(agrees, edges):
    examples = torch.randn(3), torch.logspace(-12, 1, 99), -torch.logspace(-3, 0, 99), edges(20)
    agrees(torch.erf, *examples, fires="erf_near_zero", atol=0, backend="openvino")


@in_both
def test_max_pooling_drops_a_window_that_lies_in_the_padding(agrees, backend):
    def pool(x):
        padded = F.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_indices=True)
        return padded, F.max_pool2d(x, (1, 3), (3, 2), ceil_mode=True)

    examples = [torch.randn(1, 2, *size) for size in ((5, 6), (6, 5), (3, 3), (7, 8))]
    fires = "drop_windows_in_padding" * (backend == "openvino")
    agrees(pool, *examples, fires=fires, backend=backend)


@needs_openvino
def test_openvino_is_exact_over_32_bits(agrees):
    def compute(a, b):
        third = a // 4
        quotients = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a % 1000, 100 // b
        reduced = third.sum(1), a.amax(0), a.amin(), (b % 1290).prod(1), third @ b.sign().T
        wrapped = a.to(torch.uint8) * b.to(torch.uint8), a.to(torch.int8) - 100
        chosen = torch.where(~(b > 0), a, b), third.clamp(-123456789, 123456789), a[:, b[0, :0]]
        products = torch.einsum("ij,ij->i", third, b.sign()), a[b > 0].sum() * 0
        moved = a >> (b & 63), F.pad(a, (1, 0), value=123456789)
        return quotients, reduced, wrapped, chosen, products, moved

    edges = torch.tensor([TOP, -TOP, TOP - 1, 2**24 + 1, -(2**30), 1, -1, 2, 3, -7, 1000, 65537])
    pairs = torch.cartesian_prod(edges, edges).T.reshape(2, -1, 3)
    noise = torch.randint(-TOP, TOP, (2, 300, 3))
    noise[1] = (noise[1] >> torch.randint(31, (300, 3))) | 1
    examples = [tuple(pairs.contiguous()), tuple(noise), (noise[0, :2] % 9, noise[1, :2].sign())]
    agrees(compute, *examples, fires="exact_integers shift_by_arithmetic", backend="openvino")


@needs_openvino
def test_openvino_rounds_quotients_as_pytorch_does(agrees):
    def steps(a, b):
        return (a / b).floor(), (a / 255 >= 0.2), (a / 41).long(), a // 0.1, a % 0.1, a % -b

    b = torch.arange(1.0, 500)
    examples = (b[:3], b[:3] + 1), (b, b), (b * 7, b), (-b, b * 0.1)
    agrees(steps, *examples, fires="exact_float_quotients", backend="openvino")


@needs_openvino
def test_openvino_keeps_ties_in_order(agrees):
    def sort(x):
        return x.sort(stable=True), x[:9].view(3, 3).sort(dim=0, descending=True, stable=True)

    lengths = (9, 40, 70_000)  # the last needs two digits
    examples = [torch.randint(n, (n,)).float() // 2 for n in lengths] + [torch.zeros(50)]
    agrees(sort, *examples, fires="sort_with_ties_in_order", backend="openvino")


@needs_openvino
def test_openvino_with_a_fully_masked_row(agrees):
    def attend(q, keep):
        bias = torch.where(keep, 0, -torch.inf)[:, None, None]
        masks = bias, keep[:, None, None], bias.clamp(min=torch.finfo().min)
        outputs = [F.scaled_dot_product_attention(q, q, q, mask) for mask in masks]
        return outputs, [mask.amax(-1) for mask in masks], bias.softmax(-1).nan_to_num()

    masks = torch.ones(2, 5, dtype=torch.bool), torch.arange(10).view(2, 5) > 6
    agrees(attend, *[(torch.randn(2, 2, 5, 4), keep) for keep in masks], backend="openvino")


@needs_openvino
def test_openvino_refuses_a_constant_beyond_32_bits(agrees, tmp_path):
    table = torch.tensor([1, 2, 1_700_000_000_000])
    with pytest.raises(mmrewrite.ExportError, match=r"32 bits.*\n  1700000000000\n.*test_edge"):
        agrees(lambda i: table[i], torch.tensor([0, 1]), backend="openvino")

    def limited(x):
        return x.clamp(max=2**40)[1:], x.masked_fill(x > 5, torch.iinfo(torch.int64).max).amin()

    agrees(limited, torch.tensor([3, 9]), torch.tensor([TOP, -TOP, 0]), backend="openvino")


class Packed(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 4, num_layers=2, bidirectional=True)

    def forward(self, x, lengths):
        rnn = torch.nn.utils.rnn
        output, state = self.layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return rnn.pad_packed_sequence(output)[0], state


@needs_openvino
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_openvino_heeds_the_lengths_of_packed_sequences(agrees, kind):
    batches = (5, [3, 5]), (7, [7, 1, 4]), (6, [2, 4, 2, 3])
    examples = [(torch.randn(t, len(n), 3), torch.tensor(n)) for t, n in batches]
    agrees(Packed(kind), *examples, fires="recur_without_lengths", backend="openvino")


@needs_openvino
def test_openvino_transforms_any_length(agrees):
    def transform(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        cut = torch.fft.fft(x.T, 601, 0, norm="ortho")
        return spectrum, torch.fft.irfft(spectrum, x.shape[1], norm="ortho"), cut

    examples = [torch.randn(2, n) for n in (12, 2, 7, 1024, 8209, 50_001)]
    agrees(transform, *examples, fires="transforms_by_convolution", backend="openvino", atol=1e-4)
