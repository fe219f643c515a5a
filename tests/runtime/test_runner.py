"""The runner that takes and gives NumPy arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mmrewrite import ExportError, runtime


@pytest.fixture
def opened(deploy):
    return lambda *args, **options: runtime.load(deploy(*args, check=False, **options).work_dir)


def test_results_have_the_models_structure_and_dtypes(opened):
    def model(z, half, pair):
        return {"z": z * 2j, "half": half * 2, "top": pair[0].topk(2), "n": pair[1] + 1}

    z, half = torch.randn(3, dtype=torch.complex64), torch.randn(3).bfloat16()
    pair = torch.randn(4), torch.tensor(7)
    runner, expected = opened(model, z, half, pair), model(z, half, pair)
    found = runner(z.numpy(), half.float().numpy(), (pair[0].numpy(), np.int64(7)))
    assert [found[key].dtype for key in ("z", "half", "n")] == ["complex64", "float32", "int64"]
    np.testing.assert_allclose(found["z"], expected["z"], atol=1e-6)
    np.testing.assert_array_equal(found["half"], expected["half"].float())
    np.testing.assert_array_equal(found["top"].indices, expected["top"].indices)
    assert found["n"] == 8


def test_arrays_count_by_their_values_however_they_are_stored(opened):
    runner = opened(lambda x: x.cumsum(1), torch.rand(3, 3))
    x = np.arange(9, dtype="f").reshape(3, 3)
    frozen = x.copy()
    frozen.flags.writeable = False
    for same in (np.asfortranarray(x), x.astype(">f4"), frozen, np.repeat(x, 2, 1)[:, ::2]):
        np.testing.assert_array_equal(runner(same), x.cumsum(1))
    for wrong, said in (
        (x.tolist(), "NumPy array, not a list"),
        (torch.rand(3, 3), "mmrewrite.load"),
    ):
        with pytest.raises(ExportError, match=said):
            runner(wrong)


def test_a_shape_that_passed_does_not_let_values_or_other_shapes_through(opened):
    axes, ranges = [{0: "n"}, {0: "n"}], {"a": (0.1, 0.7)}
    a = torch.full((2,), 0.5)
    runner = opened(lambda a, b: a + b, a, a.clone(), dynamic_axes=axes, value_ranges=ranges)
    edges = np.array([0.1, 0.7], "f")
    np.testing.assert_array_equal(runner(edges, edges), 2 * edges)
    for value in (
        np.nextafter(edges[0], 0, dtype="f"),
        np.nextafter(edges[1], 1, dtype="f"),
        np.nan,
    ):
        with pytest.raises(ExportError, match="outside its value range"):
            runner(np.full(2, value, "f"), edges)
    with pytest.raises(ExportError, match=r"b has the shape \[1\]"):
        runner(edges, edges[:1])


def test_an_input_that_the_model_writes_to_is_written(deploy):
    runner = runtime.load(
        deploy(lambda total, x: total.add_(x), torch.zeros(2), torch.ones(2)).work_dir
    )
    memory = np.zeros(4, "f")
    for _ in range(3):
        runner(memory[::2], np.ones(2, "f"))
    assert memory.tolist() == [3, 0, 3, 0]


def test_threads_get_their_own_results(opened):
    runner = opened(lambda x: x * 2, torch.rand(3), dynamic_axes=[{0: "n"}])
    calls = [np.full(1 + n % 7, n, "f") for n in range(300)]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(np.array_equal, pool.map(runner, calls), (2 * x for x in calls)))
