import torch
from torch import rand, randint, randn


def test_scans(agrees, edges):
    def scans(x):
        return {
            "cummax": x.cummax(1),
            "cummin": x.cummin(-2),
            "cumprod": x.cumprod(-1),
            "cumprod64": x.double().cumprod(0),
            "integers": (x.nan_to_num(0, 2, -2).long().cumprod(1), (x > 0).cummax(1)),
            "logcumsumexp": (x.nan_to_num(0, 1, -1) * 90).logcumsumexp(1),
            "logcumsumexp narrow": x.nan_to_num(0, 1, -float("inf")).logcumsumexp(1),
        }

    examples = randn(3, 5), edges(20, 9), edges(4, 33), randn(1, 1)
    agrees(scans, *examples, fires="running_extreme running_product running_log_sum", atol=1e-4)


def test_order_statistics(agrees, edges):
    def statistics(x):
        return {
            "sort": x.sort(dim=1, stable=True),
            "descending": x.sort(dim=0, descending=True, stable=True),
            "unstable": x.sort().values,
            "topk": (x.topk(2).values, x.topk(2, largest=False).values),
            "kthvalue": x.kthvalue(2, 1, keepdim=True).values,
            "median": (x.median(), x.median(1), x.nanmedian(), x.nanmedian(0).values),
            "mode": x.nan_to_num().round().mode(1).values,
        }

    fires = "stable_sort topk_with_nan kth_value median_along median_of_all most_frequent"
    extremes = torch.tensor([[float("nan"), float("inf"), torch.finfo().max, 0.0]])
    agrees(statistics, randn(3, 6), edges(9, 7), edges(2, 40), extremes, fires=fires)


def test_quantiles(agrees):
    def quantiles(x):
        q = torch.tensor([0.0, 0.3, 0.5, 1.0])
        modes = ("linear", "lower", "higher", "nearest", "midpoint")
        found = [x.quantile(q, 1, interpolation=mode) for mode in modes]
        return found, x.quantile(0.9), x.nanquantile(0.4, 0, keepdim=True)

    holed = randn(4, 9)
    holed[1, 2] = holed[:, 4] = float("nan")
    agrees(quantiles, randn(3, 6), randn(2, 1), holed, fires="quantiles")


def test_extremes_with_nan(agrees, edges):
    def extremes(x):
        found = x.amax(), x.amin(1), x.max(), x.max(1), x.min(0, keepdim=True), x.aminmax()
        return found, x.argmax(1), x.argmin(), x.argmax(keepdim=True)

    fires = "extreme_value extreme_with_index extreme_index"
    agrees(extremes, randn(3, 5), edges(30, 4), edges(2, 50), fires=fires)


def test_reductions_with_kept_axes_and_dtypes(agrees):
    def reductions(x):
        norm = torch.linalg.vector_norm(x, 3, keepdim=True)
        counts = (x * 99).int()
        return norm, counts.mean(1, dtype=torch.float32), x.mean(None, True), counts.prod(1)

    agrees(reductions, randn(3, 5), randn(2, 7), fires="norm_of_all mean_in_dtype product_in_dtype")


def test_searching(agrees, edges):
    def searches(rows, x):
        ordered = rows.round().sort().values
        return {
            "rows": torch.searchsorted(ordered, x),
            "right": torch.searchsorted(ordered[0], x, side="right", out_int32=True),
            "sorter": torch.searchsorted(rows, x, sorter=rows.argsort()),
            "number": torch.searchsorted(ordered[0], 0.5),
            "buckets": torch.bucketize(x, ordered[1], right=True),
            "isin": (torch.isin(x, ordered), torch.isin(x, x[0], invert=True)),
        }

    examples = [(randn(2, n), edges(2, m)) for n, m in ((5, 3), (16, 30), (1, 9))]
    agrees(searches, *examples, fires="search_sorted bucket_of is_in")


def test_histograms(agrees):
    def histograms(x):
        return {
            "histc": (x.histc(5), x.histc(4, -1, 1)),
            "histogram": torch.histogram(x, 4, weight=x.abs(), density=True),
            "edges": torch.histogram(x, torch.tensor([-1.0, 0.0, 0.25, 1.0])),
            "joint": torch.histogramdd(x, [2, 3]),
        }

    fires = "equal_bins histogram_with_edges histogram_edges joint_histogram"
    agrees(histograms, randn(9, 2), randn(40, 2).round(), torch.ones(3, 2), fires=fires)


def test_counts_runs_and_repeats(agrees):
    def counts(labels, weights):
        pairs = torch.stack([labels, labels // 2], 1).float()
        return {
            "bincount": labels.bincount(weights, minlength=2).float(),
            "runs": labels.unique_consecutive(return_inverse=True, return_counts=True),
            "rows": pairs.unique_consecutive(return_counts=True, dim=0),
            "repeats": pairs.repeat_interleave(labels, 0),
        }

    examples = [(randint(0, k, (n,)), rand(n)) for n, k in ((6, 3), (30, 4), (1, 1), (0, 1))]
    agrees(counts, *examples, fires="weighted_bincount collapse_runs repeated_positions")
