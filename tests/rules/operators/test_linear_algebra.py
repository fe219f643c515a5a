import onnx
import pytest
import torch
from torch import linalg, randn

import mmrewrite

SIZES = ((2, 4), (3, 7), (1, 1), (2, 20))


def positive(a):
    return a @ a.mT / a.shape[-1] + torch.eye(a.shape[-1])


def needs_pivoting(batch, n):
    return (torch.eye(n) * 3 + randn(batch, n, n) / n).roll(1, -1)


def test_solving(agrees):
    def solutions(a, b):
        lu, pivots = linalg.lu_factor(a)
        return {
            "inverse": (a.inverse(), linalg.matrix_power(a, -2)),
            "solve": (linalg.solve(a, b), linalg.solve(a, b.mT, left=False)),
            "vector": linalg.solve(a, b[0, :, 0]),
            "lu": (lu, pivots, linalg.lu(a), torch.lu_unpack(lu, pivots)),
            "lu_solve": linalg.lu_solve(lu, pivots, b, adjoint=True),
            "determinant": (linalg.slogdet(a), a.logdet(), a.double().det()),
        }

    fires = "invert_by_lu solve_by_lu lu_packed lu_separate lu_unpacked solve_from_lu"
    fires += " signed_log_determinant determinant_by_lu no_singularity_error"
    agrees(solutions, *((needs_pivoting(b, n), randn(b, n, 2)) for b, n in SIZES), fires=fires)


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
def test_triangles(agrees):
    def solutions(a, b):
        lower = linalg.cholesky(a)
        return {
            "cholesky": (lower, linalg.cholesky_ex(a, upper=True), linalg.cholesky_ex(-a).info),
            "from factor": (b.cholesky_solve(lower), lower.mT.cholesky_inverse(upper=True)),
            "triangle": linalg.solve_triangular(a, b.mT, upper=True, left=False),
            "legacy": b.triangular_solve(a, transpose=True, unitriangular=True).solution,
        }

    fires = "cholesky_factor solve_from_cholesky invert_from_cholesky solve_triangle"
    examples = ((positive(randn(b, n, n)), randn(b, n, 2)) for b, n in SIZES)
    agrees(solutions, *examples, fires=f"{fires} solve_triangle_legacy")


def test_a_singular_matrix_is_reported_in_info(agrees):
    def infos(a):
        return linalg.inv_ex(a).info, linalg.slogdet(a)

    agrees(infos, randn(2, 2), torch.tensor([[1.0, 2], [2, 4]]), torch.zeros(2, 2))


def test_qr(agrees):
    def factors(a):
        packed, tau = a.geqrf()
        product = linalg.householder_product(packed, tau)
        return linalg.qr(a), linalg.qr(a, "complete"), packed, product, packed.ormqr(tau, a)

    fires = "qr_factors qr_packed product_of_reflections multiply_by_q"
    agrees(factors, randn(2, 5, 3), randn(2, 9, 4), torch.zeros(2, 3, 2), fires=fires)


def test_singular_values_at_any_shape_and_rank(agrees):
    def spectra(a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        square = linalg.svd(a).U
        return s, (u * s.unsqueeze(-2)) @ vh, square.mT @ square, vh @ vh.mT, a.pinverse(1e-5)

    low_rank = randn(2, 6, 2) @ randn(2, 2, 5)
    examples = randn(2, 5, 3), randn(2, 3, 8), low_rank, torch.zeros(2, 2, 2), randn(2, 1, 1)
    agrees(spectra, *examples, randn(2, 30, 25), fires="jacobi_svd pseudo_inverse", atol=1e-4)


def test_symmetric_and_square_functions(agrees):
    def spectra(a):
        values, vectors = linalg.eigh(a)
        return {
            "eigh": (values, (vectors * values.unsqueeze(-2)) @ vectors.mT),
            "upper": linalg.eigvalsh(a, "U"),
            "exp": a.matrix_exp(),
            "root": linalg.matrix_sqrth(positive(a)),
            "polar": linalg.polar(positive(a) + a / 9),
        }

    examples = [randn(b, n, n) for b, n in SIZES] + [torch.diag(torch.tensor([1.0, -1, 1]))[None]]
    fires = "jacobi_eigh matrix_exponential symmetric_root polar_factors"
    agrees(spectra, *examples, fires=fires, atol=1e-4)


def test_least_squares_and_norms(agrees):
    def fits(a, b):
        norms = linalg.matrix_norm(a, 2), linalg.matrix_norm(a, "nuc"), linalg.matrix_rank(a)
        return linalg.lstsq(a, b), linalg.lstsq(a, b[:, 0], driver="gelsd"), norms

    agrees(fits, *((randn(n, 3), randn(n, 2)) for n in (6, 11)), fires="least_squares", atol=1e-4)


def test_distances_and_covariances(agrees):
    def distances(a, b):
        found = [torch.cdist(a, b, p) for p in (0, 0.5, 1, 2, float("inf"))]
        return found, torch.pdist(a), a.T.cov(aweights=a[:, 0].abs()), a.T.corrcoef()

    examples = [(randn(n, 3), randn(2, m, 3)) for n, m in ((4, 5), (30, 2), (2, 1))]
    agrees(distances, *examples, fires="cross_distances pair_distances covariance correlation")


def count_nodes(graph):
    inner = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return len(graph.node) + sum(map(count_nodes, inner))


def test_the_graph_does_not_grow_with_the_matrix(agrees):
    counts = []
    for n in (6, 48):
        result = agrees(lambda a: (a.inverse(), linalg.svdvals(a)), positive(randn(n, n)))
        counts.append(count_nodes(onnx.load(result.files[0]).graph))
    assert counts[0] == counts[1]


def test_what_depends_on_weights_alone_is_folded(agrees):
    class Flow(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(randn(4, 4))

        def forward(self, x):
            radius = linalg.eigvals(self.weight).abs().max()  # which has no translation
            return x @ (self.weight * 2).inverse() / radius + self.weight.slogdet()[1]

    result = agrees(Flow(), randn(2, 4), randn(3, 4), fires="fold_weights")
    assert "Loop" not in {node.op_type for node in onnx.load(result.files[0]).graph.node}


def test_an_operator_without_a_rule_is_refused_by_name(agrees):
    with pytest.raises(mmrewrite.ExportError, match="linalg_eig"):
        agrees(lambda a: linalg.eig(a).eigenvalues.abs(), randn(3, 3))


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_integer_product_is_exact_and_keeps_its_weight_in_bytes(agrees, tmp_path, backend):
    pytest.importorskip(backend)
    weight = torch.randint(-128, 128, (64, 512), dtype=torch.int8)
    weight[0], weight[1] = -128, 127
    examples = [torch.randint(-128, 128, (n, 512), dtype=torch.int8) for n in (3, 20)]
    examples += [torch.full((1, 512), extreme, dtype=torch.int8) for extreme in (-128, 127)]
    product = lambda x: torch._int_mm(x, weight.t())  # noqa: E731
    agrees(product, *examples, fires="integer_matmul", backend=backend)
    assert max(file.stat().st_size for file in tmp_path.glob("end2end.*")) < 1.5 * weight.numel()
