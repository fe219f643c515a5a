import pytest
import torch
from torch import rand, randint, randn

import mmrewrite

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_scatter_and_index_reductions(agrees, edges):
    def reductions(x, index):
        base, wide = torch.arange(10.0).view(5, 2), index[:, None].expand(-1, 2)
        found = {
            f"{how} {keep}": (
                base.scatter_reduce(0, wide, x, how, include_self=keep),
                base.index_reduce(0, index, x, how, include_self=keep),
            )
            for how in ("mean", "amax", "amin", "prod")
            for keep in (True, False)
        }
        return found | {
            "larger source": base.scatter_add(0, wide[:, :1], x),
            "integers": base.long().scatter_reduce(0, wide, -wide, "mean"),
            "legacy": base.scatter(0, wide, 2.0, reduce="multiply"),
            "put": base.put(index, x[:, 0], accumulate=True),
            "segments": torch.segment_reduce(x, "mean", lengths=index.bincount(minlength=4)),
        }

    examples = [(make(n, 2), randint(0, 4, (n,))) for make, n in ((randn, 6), (edges, 15))]
    agrees(reductions, *examples, fires="scatter_any reduce_at_index put_flat reduce_segments")


def test_masks_and_indices(agrees):
    def edits(x):
        hit, rows = x[:, 0, 0] > 0, torch.arange(x.shape[0])
        a, b, c = x.clone(), x.clone(), x.clone()
        a[hit, 2] = x[hit, 1] * 2
        b[:, x[0] > 0] = -1.0
        c[rows, :, -(rows % 2)] = x[:, :, 0] + 1
        return {
            "assigned": (a, b, c),
            "taken": x.take_along_dim(x[:, :1].argsort(0), 0),
            "added": x.index_add(0, rows // 2, x),
            "selected": (x.masked_select(x[0] > 0), (x > 0).nonzero_static(size=7)),
            "diagonal": (x.diagonal_scatter(x[:, 0, :1], -2, 1, 2), x.log().diagonal(1, 2, 0)),
        }

    fires = (
        "put_at_indices select_masked nonzero_padded put_diagonal take_diagonal take_along_any_size"
    )
    agrees(edits, randn(4, 3, 2), randn(9, 3, 2), -rand(1, 3, 2), fires=fires)


class Graph(torch.nn.Module):
    def __init__(self):
        super().__init__()
        dense = rand(5, 5) * (rand(5, 5) > 0.5)
        self.register_buffer("adjacency", dense.to_sparse())
        self.rows = dense.T.contiguous().to_sparse_csr()

    def forward(self, x, edges, weights):
        given = torch.sparse_coo_tensor(edges, weights, (5, 5))
        ordered = edges[0].sort().values
        starts = torch.searchsorted(ordered, torch.arange(6))
        by_rows = torch.sparse_csr_tensor(starts, edges[1], weights, (5, 5))
        return [
            torch.sparse.mm(self.adjacency, x) + self.rows @ x + torch.spmm(given.t() * 2, x),
            torch.sparse.addmm(x, given, x, beta=0.5) + torch.mm(by_rows, x),
            given.to_dense() + torch.sparse.sum(given, 1).to_dense(),
            given.coalesce().values(),
            given.coalesce().indices(),
            x.relu().to_sparse().t() @ x,
        ]


def test_sparse_products(agrees):
    model = Graph()
    examples = [(randn(5, 3), randint(0, 5, (2, n)), rand(n)) for n in (6, 20)]
    fires = "entries_for_sparse_weights entries_from_lists entries_from_rows entries_from_dense"
    agrees(model, *examples, fires=fires)
    assert model.state_dict()["adjacency"].is_sparse and model.rows.layout is torch.sparse_csr


def test_another_sparse_operation_is_refused_by_name(agrees):
    with pytest.raises(mmrewrite.ExportError, match=r"softmax .* to_dense"):
        agrees(lambda x: torch.sparse.softmax(x.to_sparse(), 1).to_dense(), randn(3, 3))
