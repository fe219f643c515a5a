"""The shortcuts for large models leave the file as it would have been."""

import io

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxscript._framework_apis import torch_2_5
from torch import nn

import mmrewrite
from mmrewrite.backends import onnx_files
from mmrewrite.capture.speedups import fast_stages
from mmrewrite.checking.reference import Workload
from mmrewrite.onnx import streaming
from mmrewrite.torch_compat.watching import Intercept


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=4).flatmap(
        lambda shape: st.tuples(st.just(shape), st.permutations(range(len(shape))))
    ),
    st.sampled_from(["float16", "float32", "int8", "int64"]),
    st.integers(1, 200),
)
def test_a_view_is_written_in_order_whatever_the_block(layout, dtype, block):
    shape, order = layout
    view = np.arange(np.prod(shape)).astype(dtype).reshape(shape).transpose(order)
    weight = ir.Value(name="weight", const_value=ir.Tensor(view))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "BLOCK_BYTES", block)
        streaming.stream_transposed([weight])
        weight.const_value.tofile(file := io.BytesIO())
    assert file.getvalue() == view.tobytes()
    assert np.array_equal(weight.const_value.numpy(), view)


@pytest.mark.parametrize("inline_bytes", [0, 2**30])
def test_streamed_weights_equal_those_folded_in_memory(tmp_path, monkeypatch, inline_bytes):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.ConvTranspose2d(6, 5, 3), nn.BatchNorm2d(5), nn.Linear(8, 7)),
    )
    model(torch.randn(4, 4, 8, 8) * 3)  # gives the norms statistics
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", inline_bytes)
    made, original = [], streaming.Streamed.__init__
    monkeypatch.setattr(
        streaming.Streamed, "__init__", lambda *args: made.append(1) or original(*args)
    )

    def weights(block):
        monkeypatch.setattr(streaming, "BLOCK_BYTES", block)
        result = mmrewrite.export(model, (torch.ones(1, 4, 8, 8),), work_dir=tmp_path / str(block))
        tensors = onnx.load(result.files[0]).graph.initializer
        return {tensor.name: onnx.numpy_helper.to_array(tensor).tobytes() for tensor in tensors}

    in_memory = weights(2**30)
    assert not made
    assert weights(100) == in_memory
    assert made


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_table_written_in_pieces_keeps_every_row(deploy, monkeypatch, dtype):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 0)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 100)
    monkeypatch.setattr(streaming, "TABLE_BLOCK_BYTES", 100)
    table, rows = nn.Embedding(53, 7, dtype=dtype), torch.arange(53)
    result = deploy(table, rows[:4], dynamic_axes=[{0: "n"}])
    assert torch.equal(mmrewrite.load(result.work_dir)(rows), table.weight)


def test_the_translations_are_those_that_onnxscript_lists():
    def listed(operators):
        return [(each.qualified_name, each.function, each.is_complex) for each in operators]

    original = torch_2_5.get_torchlib_ops
    assert listed(fast_stages._torchlib_operators(original)) == listed(original())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "shape", "products"),
    [
        (nn.Linear(4, 5), (2, 3, 4), 2 * 3 * 4 * 5),
        (nn.Conv2d(4, 6, 3, groups=2), (1, 4, 5, 5), 6 * 3 * 3 * 2 * 9),
        (lambda x: x @ x.mT, (2, 3, 4), 2 * 3 * 3 * 4),
        (nn.ReLU(), (2, 3), 0),
    ],
)
def test_products_are_counted(mode, layer, shape, products):
    with mode(), Intercept(count := Workload()):
        layer(torch.ones(shape))
    assert count.products == products
