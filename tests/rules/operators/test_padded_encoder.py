import pytest
import torch
from torch import nn, randn


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, **options)

    def forward(self, x, padded):
        return self.encoder(x, src_key_padding_mask=padded)


def masked(*rows):
    padded = torch.tensor([[sign == "-" for sign in row] for row in rows])
    return randn(*padded.shape, 8), padded


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("drops", [True, False])
def test_padded_positions_are_as_in_pytorch(agrees, drops):
    model = Encoder(norm=nn.LayerNorm(8), enable_nested_tensor=drops)
    nn.init.normal_(model.encoder.norm.bias)
    examples = masked("++++", "++--"), masked("+-", "++", "+-"), masked("+-+", "++-"), masked("+")
    agrees(model, *examples, fires="zero_padded_positions" * drops)
