"""Rules for kernels that a runtime lacks. The lowered program runs in PyTorch, or in ExecuTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, linalg, rand, randint, randn
from torch.utils import _pytree as pytree

import mmrewrite
from mmrewrite.backends.base import Artifact, Backend, register_backend
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.torch_compat.fx_nodes import nodes_of

aten = torch.ops.aten
LACKED = "sort scatter_reduce avg_pool3d max_pool3d_with_indices _embedding_bag _fft_r2c"


class Small(Backend):
    """Has most of Core ATen, and neither loops nor float64."""

    has_float64 = False
    programs = []  # noqa: RUF012

    def form(self, signature):
        return "program"

    def has_kernel(self, operator):
        name = getattr(operator, "overloadpacket", operator).__name__
        is_core = torch.Tag.core in getattr(operator, "tags", ())
        return is_core and name not in LACKED.split() and not name.startswith("_fft")

    def build(self, captured, folder, options):
        self.programs.append(captured.program)
        return Artifact([])

    def open(self, folder, artifact, threads=None):
        raise NotImplementedError


class Looping(Small):
    has_float64 = True

    def has_kernel(self, operator):
        return operator is torch.ops.higher_order.scan or super().has_kernel(operator)


@pytest.fixture
def lowered(tmp_path):
    """Lower on the first example, compare on all, and return the program and the rules."""

    def check(function, *examples, backend=Small, atol=1e-4, **options):
        register_backend("small", "program", backend)
        examples = [e if isinstance(e, tuple) else (e,) for e in examples]

        def model(*tensors):
            results = pytree.tree_leaves(function(*tensors))
            return [torch.view_as_real(x) if x.is_complex() else x for x in results]

        result = mmrewrite.export(
            model, examples[0], backend="small", work_dir=tmp_path, check=False, **options
        )
        program = Small.programs.pop()
        for example in examples:
            actual = pytree.tree_leaves(program.module()(*example))
            torch.testing.assert_close(
                actual, model(*example), rtol=1e-4, atol=atol, equal_nan=True
            )
        return program, result.report.rules

    yield check
    BACKENDS.pop("small", None)


def assert_runnable(program):
    """Nothing is left that the backend lacks, once PyTorch has decomposed the rest."""
    table = torch.export.default_decompositions()
    for node in nodes_of(program.graph_module):
        values = pytree.tree_leaves(node.meta.get("val"))
        assert not any(torch.is_tensor(x) and x.is_complex() for x in values), node.format_node()
        if hasattr(node.target, "overloadpacket") and any(map(torch.is_tensor, values)):
            assert Small("small").has_kernel(node.target) or node.target in table, node.target


def spd(n):
    a = randn(2, n, n)
    return a @ a.mT + torch.eye(n)


def boxes(count):
    corners = rand(count, 2) * 16 - 3
    return torch.cat([randint(2, (count, 1)), corners, corners + rand(count, 2) ** 2 * 30], 1)


def test_order_with_ties_and_nan(lowered, edges):
    def model(x):
        return x.sort(dim=0, descending=True, stable=True), x.argsort(stable=True), x.cummax(1)

    assert_runnable(lowered(model, randn(5, 6), edges(5, 6), edges(5, 6))[0])


def test_sorting_and_scattering_at_any_length(lowered):
    def model(x, index):
        return x.sort(), torch.ones(4).scatter_reduce(0, index, x, "amax")

    examples = [(randn(n), randint(4, (n,))) for n in (5, 17, 2)]
    axes = [{0: mmrewrite.Axis("n", max=17)}] * 2
    assert_runnable(lowered(model, *examples, dynamic_axes=axes)[0])


@pytest.mark.parametrize("n", [7, 540])
def test_transforms(lowered, n):
    def model(x):
        z = fft.rfft2(x, norm="ortho")
        return z, fft.ifft(fft.fft(x, dim=0).conj()), fft.irfft(z * 1j, n), fft.irfft(z, 6)

    assert_runnable(lowered(model, randn(3, n), rand(3, n), atol=1e-3)[0])


def test_complex_arithmetic_and_weights(lowered):
    weight = randn(3, 2, dtype=torch.cfloat)

    def model(x):
        z = torch.view_as_complex(x) * torch.polar(x[..., 0].abs(), x[0, :, 1])
        out = torch.zeros(2, 4, dtype=torch.cfloat)
        out[:, 1:3] = z @ weight
        return out.mT.flip(-1).abs(), torch.cat([z, z.roll(1, -1)], -1).sum(0), (z / 2).conj().imag

    assert_runnable(lowered(model, randn(2, 3, 2), randn(2, 3, 2))[0])


@pytest.mark.parametrize("backend", [Small, Looping])
def test_a_loop_is_unrolled_or_scanned(lowered, backend):
    def model(a):
        return linalg.cholesky(a).mT.view(-1)

    program, rules = lowered(model, spd(4), spd(4), backend=backend)
    assert_runnable(program)
    assert rules["cholesky_factor"].calls == 1
    assert bool(nodes_of(program.graph_module, [torch.ops.higher_order.scan])) == (
        backend is Looping
    )
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    assert (torch.float64 in dtypes) == backend.has_float64


def test_regions_and_deformable_convolution(lowered):
    ops = pytest.importorskip("torchvision.ops")
    weight, bias = randn(4, 2, 2, 3), randn(4)

    def model(x, rois, offset):
        return (
            ops.roi_align(x, rois, (2, 3), 0.5, 2, aligned=True),
            ops.roi_align(x, rois, (3, 2), 0.75),
            ops.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 0), (1, 2), offset[:, :12]),
        )

    examples = [(randn(2, 4, 6, 9), boxes(30), randn(2, 24, 4, 5) * 2) for _ in range(3)]
    assert_runnable(lowered(model, *examples)[0])


def test_topk_where_there_is_only_sort(lowered):
    class Sorting(Small):
        def has_kernel(self, operator):
            return operator is not aten.topk.default

    _, rules = lowered(lambda x: x.topk(2, 0, largest=False), randn(4, 3), backend=Sorting)
    assert rules["topk_by_sort"].calls == 1


def test_what_the_converter_can_decompose_stays_whole(lowered):
    def model(x):
        return F.silu(F.linear(x, x)).hypot(x).argsort()

    program, rules = lowered(model, randn(3, 3))
    assert {aten.silu.default, aten.linear.default} <= {n.target for n in program.graph.nodes}
    assert rules["sort_by_two_topks"].calls == 1
    assert lowered(lambda x: x.topk(2), randn(3, 3))[1]["sort_by_two_topks"].status == "idle"


def _scatters(x):
    index = (x * 2).long().clamp(-1, 2) + 1
    kinds = ("amax", "amin", "prod", "mean", "sum")
    return [x.scatter_reduce(1, index, x * 3, k, include_self=k == "prod") for k in kinds]


def _bags(x):
    index, starts = (x[0] > 0).long(), torch.tensor([0, 2, 2])
    return [F.embedding_bag(index, x, starts, mode=mode) for mode in ("mean", "max")]


def _volumes(x):
    x = x.reshape(1, 4, 2, 3)
    return (
        F.avg_pool3d(x, (3, 1, 2), 2, (1, 0, 1), ceil_mode=True, count_include_pad=False),
        F.avg_pool3d(x, 2, divisor_override=3),
        F.max_pool3d(x[None], 2, 1, 1, (2, 1, 1), return_indices=True),
    )


def _short_time(x):
    window = torch.hann_window(8)
    return torch.istft(
        torch.stft(x.flatten(), 8, 2, window=window, return_complex=True), 8, 2, window=window
    )


def _experts(x):
    pytest.importorskip("transformers.integrations.moe")
    ends = (x[:3, 0] > 0).int().cumsum(0, dtype=torch.int32)
    return torch.ops.transformers.grouped_mm_fallback(x, x.view(1, 6, 4) * x[:3, :1, None], ends)


FAMILIES = {
    "scatters": _scatters,
    "bags": _bags,
    "volumes": _volumes,
    "short_time": _short_time,
    "experts": _experts,
    "statistics": lambda x: (x.median(1), x.median(), x.round().mode().values, x.quantile(0.3)),
    "searches": lambda x: (
        torch.searchsorted(x.abs().cumsum(1), x),
        torch.bucketize(x, torch.tensor([-1.0, 0.0, 2.0])),
        x.histc(5),
    ),
    "scans": lambda x: (x.cumprod(1), x.logcumsumexp(0), x.cummin(1)),
    "special": lambda x: (x.lgamma(), x.digamma(), x.tanh().erfinv(), x.i0()),
    "resizing": lambda x: (
        F.adaptive_max_pool2d(x[None], (3, 4)),
        F.interpolate(x[None, None], (3, 4), mode="bicubic", antialias=True),
    ),
    "elimination": lambda x: (linalg.inv(x @ x.T), linalg.det(x[:, :4]), linalg.qr(x)),
    "jacobi": lambda x: (linalg.svdvals(x), linalg.pinv(x), linalg.eigvalsh(x @ x.T)),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_families(lowered, family):
    assert_runnable(lowered(FAMILIES[family], randn(4, 6), randn(4, 6), backend=Looping)[0])


def test_in_executorch(agrees):
    pytest.importorskip("executorch")

    class Model(torch.nn.Linear):
        def forward(self, x):
            places = torch.searchsorted(self.bias.abs().cumsum(0), x)  # a loop, on a parameter
            return places.argsort(stable=True), fft.fft(x).abs()

    agrees(Model(1, 5), randn(3, 6), randn(3, 6), backend="executorch", fires="search_sorted")


@pytest.mark.slow
def test_executorch_takes_remainders_of_negative_integers(agrees):
    pytest.importorskip("executorch")
    examples = torch.arange(-9, 9), randint(-500, 500, (18,))
    agrees(lambda x: (x % 4, x % (x * 0 - 3), x >> 2), *examples, backend="executorch")


@pytest.mark.slow
def test_executorch_pads_by_negative_amounts(agrees):
    pytest.importorskip("executorch")

    def model(x):
        cropped = torch.constant_pad_nd(x, (-1, 2, 0, -2), 3.0)
        return cropped, F.pad(x, (1, 0)), F.fold(x, (2, 3), 2, padding=(0, 1))

    agrees(model, randn(4, 4), randn(4, 4), backend="executorch", fires="crop_before_padding")


@pytest.mark.slow
def test_executorch_reshapes_the_state_of_a_loop(agrees):
    pytest.importorskip("executorch")
    agrees(linalg.eigvalsh, spd(3), spd(3), backend="executorch", fires="jacobi_eigh")


@pytest.mark.slow
def test_executorch_normalizes_flat_and_offset_data(agrees):
    pytest.importorskip("executorch")
    weight = randn(4)

    def model(x):
        return (
            F.group_norm(x, 2, weight, weight),
            F.instance_norm(x, weight=weight),
            F.instance_norm(x, weight, weight.abs() + 1, use_input_stats=False),
            F.layer_norm(x[..., :50], (4, 50)),
            F.layer_norm(x[..., :255], (255,)),
            F.layer_norm(x, (256,)),
        )

    x, rules = randn(2, 4, 256), "center_before_norm shift_before_layer_norm"
    agrees(model, x, 100 - x, x * 0 + 7.3, backend="executorch", fires=rules, atol=5e-4)
