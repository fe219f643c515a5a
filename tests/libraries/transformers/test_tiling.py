import pytest
import torch

import mmrewrite

utils = pytest.importorskip("transformers.image_processing_utils")

PINPOINTS = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]


def test_the_best_resolution_for_any_image(deploy, tmp_path):
    def choose(size):
        return torch.ones(utils.select_best_resolution(size.tolist(), PINPOINTS)).sum(0)

    result = deploy(choose, torch.tensor([480, 640]), check=False)
    assert result.report.rules["best_resolution_as_argmin"].status == "fired"
    run, edges = mmrewrite.load(tmp_path / "out"), torch.tensor([1, 335, 336, 337, 672, 1008, 5000])
    for size in torch.cat([torch.cartesian_prod(edges, edges), torch.randint(1, 1500, (200, 2))]):
        assert torch.equal(run(size), choose(size))
