"""Inputs whose values must agree with the sizes of others, as in vision-language models."""

import pytest
import torch

import mmrewrite

IMAGE = 7
PROMPT = torch.tensor([[3, 4, *[IMAGE] * 6, 5, 2]])
TEXT = {0: "batch", 1: "length"}


def with_images(ids, features):
    is_image = ids == IMAGE
    torch._check_tensor_all(is_image.sum() * 2 == features.numel())
    return ids[..., None].expand(-1, -1, 2).float().masked_scatter(is_image[..., None], features)


def tiles(ids, images):
    return with_images(ids, torch.cat(list(images * 2)))


def grids(ids, patches, grid):
    widths = grid[:, 1].repeat_interleave(grid.prod(1))
    return with_images(ids, (patches * widths[:, None]).view(-1, 4, 2).mean(1))


def export_grids(deploy, model):
    axes = [TEXT, {0: "patches"}, {0: "images"}]
    return deploy(model, PROMPT, torch.randn(24, 2), torch.tensor([[4, 6]]), dynamic_axes=axes)


def test_an_example_of_one_image_is_checked_with_more(deploy, tmp_path):
    result = deploy(tiles, PROMPT, torch.randn(1, 6, 2), dynamic_axes=[TEXT, {0: "images"}])
    assert result.report.status == "passed"
    probed = [probe.sizes for probe in result.report.check.probes if probe.status == "passed"]
    assert any(sizes["images"] > sizes["batch"] > 1 for sizes in probed)
    args = PROMPT.repeat(1, 3), torch.randn(3, 6, 2)
    torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(*args), tiles(*args))


@pytest.mark.slow
def test_other_grids_are_checked_and_allowed(deploy, tmp_path):
    assert export_grids(deploy, grids).report.status == "passed"
    args = PROMPT[:, 3:], torch.randn(20, 2), torch.tensor([[2, 2], [8, 2]])
    torch.testing.assert_close(mmrewrite.load(tmp_path / "out")(*args), grids(*args))


@pytest.mark.slow
def test_a_file_that_is_wrong_only_on_another_grid_is_refused(deploy):
    def model(ids, patches, grid):
        result = grids(ids, patches, grid)
        return result + (grid.prod(1).max() > 24) if torch.compiler.is_exporting() else result

    with pytest.raises(mmrewrite.MismatchError):
        export_grids(deploy, model)


def test_sequences_packed_by_their_lengths(deploy):
    def model(x, lengths):
        return x / lengths.repeat_interleave(lengths)

    axes = [{0: "tokens"}, {0: "sequences"}]
    result = deploy(model, torch.randn(7), torch.tensor([3, 4]), dynamic_axes=axes)
    probed = [probe.sizes for probe in result.report.check.probes if probe.status == "passed"]
    assert result.report.status == "passed"
    assert any(sizes["tokens"] > 100 and sizes["sequences"] == 2 for sizes in probed)
