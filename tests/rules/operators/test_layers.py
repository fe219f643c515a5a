import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randint, randn, tensor
from torch.nn.utils import rnn


def test_attention_with_rows_that_see_nothing(agrees):
    def attend(q, valid):
        mask = valid[:, None] & valid
        bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -float("inf"))
        found = [
            F.scaled_dot_product_attention(x, x, x, m) for x in (q, q[0]) for m in (mask, bias)
        ]
        return found, F.scaled_dot_product_attention(q[0], q[0], q[0], is_causal=True, scale=0.3)

    examples = [(randn(1, 2, n, 4), torch.arange(n) < k) for n, k in ((5, 5), (7, 3), (2, 0))]
    agrees(attend, *examples, fires="attention_empty_rows attention_any_rank")


def test_batch_statistics(agrees):
    def normalise(x):
        mean, variance = torch.zeros(3), torch.ones(3)
        y = F.batch_norm(x, mean, variance, x[0, :, 0], None, training=True)
        return (
            y,
            mean,
            variance,
            torch.native_batch_norm(x, None, None, mean, variance, False, 0, 1),
        )

    fires = "batch_statistics batch_norm_without_statistics"
    agrees(normalise, randn(4, 3, 2), randn(2, 3, 5), fires=fires)


def test_losses(agrees):
    def losses(x, labels):
        weight, options = tensor([1.0, 2, 3]), nn.LinearCrossEntropyOptions()
        return {
            "soft": F.cross_entropy(x, x.flip(0).softmax(1), weight, label_smoothing=0.1),
            "smoothed": F.cross_entropy(x, labels, weight, ignore_index=1, label_smoothing=0.2),
            "chunked": F.linear_cross_entropy(x, torch.eye(3), labels, options=options),
            "gaussian": F.gaussian_nll_loss(x, x.flip(0), x[:, 0].abs(), full=True),
        }

    fires = "soft_cross_entropy unchunked_cross_entropy gaussian_loss_unchecked"
    agrees(losses, *((randn(n, 3), randint(0, 3, (n,))) for n in (5, 9)), fires=fires)


def test_ctc_loss(agrees):
    def loss(x, labels, frames, lengths):
        arguments = x.log_softmax(-1), labels, frames, lengths
        return F.ctc_loss(*arguments, reduction="none"), F.ctc_loss(*arguments, zero_infinity=True)

    examples = [
        (randn(t, 2, 4), randint(1, 4, (2, s)), tensor(frames), tensor(lengths))
        for t, s, frames, lengths in ((8, 3, [8, 6], [3, 2]), (5, 4, [2, 5], [4, 0]))
    ]
    agrees(loss, *examples, fires="ctc_forward")


class Packed(nn.Module):
    def __init__(self, layer, ordered):
        super().__init__()
        self.layer, self.ordered = layer, ordered

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=self.ordered)
        y, states = self.layer(packed._replace(data=packed.data.tanh()))
        whole = rnn.pad_packed_sequence(y, True, -1.0, total_length=x.shape[1])
        return rnn.pad_packed_sequence(y), whole, states, y.data


@pytest.mark.parametrize(
    ("kind", "ordered"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)], ids=str
)
def test_packed_sequences(agrees, kind, ordered):
    model = Packed(kind(3, 4, 2, bias=kind is not nn.RNN, bidirectional=True), ordered)
    batches = [
        (t, sorted(n, reverse=True) if ordered else n) for t, n in ((5, [3, 5]), (7, [2, 6, 1]))
    ]
    examples = [(randn(len(n), t, 3), tensor(n)) for t, n in batches]
    unchecked = "" if kind is nn.LSTM else "trust_packed_sizes"
    agrees(model, *examples, fires=f"pack_by_mask recur_packed unpack_by_index {unchecked}")


def test_a_plain_rnn_at_any_length(agrees):
    layer = nn.RNN(3, 4, nonlinearity="relu", batch_first=True)
    agrees(layer, randn(2, 5, 3), randn(3, 9, 3), fires="recur_any_length")


def test_padding_to_the_longest(agrees):
    def pad(a, b):
        return rnn.pad_sequence([a, b]), rnn.pad_sequence([a, b], True, 7.0, "left")

    examples = [(rand(n, 2), rand(m, 2)) for n, m in ((5, 3), (2, 7), (1, 1))]
    agrees(pad, *examples, fires="pad_to_longest")


@pytest.mark.parametrize("kind, bias", [(nn.GRU, False), (nn.LSTM, True)])
def test_gated_layers_keep_any_length_beside_an_item(agrees, kind, bias):
    layer = kind(3, 4, 2, bias=bias, bidirectional=True)

    def model(x):
        return layer(x + x.argmax().item())

    agrees(model, randn(5, 2, 3), randn(1, 2, 3), randn(9, 2, 3), fires="recur_any_length")


def test_an_lstm_with_projections(agrees):
    layer = nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2)
    agrees(layer, randn(2, 5, 3), randn(3, 9, 3), fires="lstm_with_projection")


def test_batch_norm_of_the_rows_that_the_data_selects(agrees):
    norm = torch.nn.BatchNorm1d(3).eval()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    examples = torch.randn(6, 3, 2), torch.ones(1, 3, 4), -torch.ones(2, 3, 1)
    agrees(lambda x: norm(x[x[:, 0, 0] > 0]), *examples, fires="batch_norm_of_any_count")
