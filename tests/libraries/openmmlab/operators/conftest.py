import importlib
from unittest import mock

import pytest
import torch

import mmrewrite
from mmrewrite.libraries.openmmlab import import_codebase


def stable_sort(x, dim=-1, descending=False, stable=True):
    """mmcv's Python leaves the order of equal scores open. Ours is that of their indices."""
    return torch.sort(x, dim=dim, descending=descending, stable=True)


@pytest.fixture(scope="session")
def ops():
    pytest.importorskip("mmcv")
    import_codebase("mmcv")
    return importlib.import_module("mmcv.ops")


@pytest.fixture
def assert_all_agree(tmp_path):
    """Export at the first inputs, and compare the file and eager mmcv with `reference` on all.

    Returns the export's result.
    """

    def run(model, reference, inputs, axes, rule, backend="onnxruntime", **options):
        options = {"check": False, "dynamic_axes": axes, "backend": backend, **options}
        result = mmrewrite.export(model, inputs[0], work_dir=tmp_path, **options)
        assert result.report.rules[rule].status == "fired"
        runner = mmrewrite.load(tmp_path)
        for index, args in enumerate(inputs):
            with torch.no_grad(), mock.patch.object(torch.Tensor, "sort", stable_sort):
                expected, found = reference(*args), {"file": runner(*args)}
                if all(map(torch.numel, args)):  # mmcv's own Python fails on some empty inputs
                    found["eager"] = model(*args)
            for name, actual in found.items():
                place = f"{name}, input {index}"
                torch.testing.assert_close(
                    actual,
                    expected,
                    rtol=1e-4,
                    atol=2e-5,
                    equal_nan=True,
                    msg=lambda text, place=place: f"{place}: {text}",
                )
        return result

    torch.manual_seed(0)
    return run
