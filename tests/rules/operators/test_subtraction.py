import torch

import mmrewrite


def test_a_float_minus_a_mask_of_integers(deploy, tmp_path):
    def invert(mask):
        return 1.0 - mask, torch.rsub(mask.int(), 0.5, alpha=2)

    deploy(invert, torch.ones(3, dtype=torch.long), dynamic_axes=[{0: "n"}], check=False)
    mask = torch.tensor([0, 1, -7, 2**20])
    torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(mask), invert(mask))
