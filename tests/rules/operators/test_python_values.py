import copy
import functools
import math
from math import log2

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, randint, randn

import mmrewrite


def test_sizes_and_values_stay_dynamic_in_python(agrees):
    def model(x, lengths):
        assert isinstance(3, int) and int("7") == 7 and len([1, 2]) == 2
        kept = x[x > 0]
        return {
            "len": (x.sum(0) / len(x), kept.topk(min(2, len(kept))).values),
            "int": (torch.arange(int(lengths.max())), x[: int(x.shape[0] * 0.5)]),
            "float": (x / float(x.shape[0]), x * float(x.max())),
            "sqrt": x / math.sqrt(x.shape[0]),
        }

    examples = [(randn(n, 3), randint(1, 9, (n,))) for n in (4, 7, 1)]
    agrees(model, *examples, fires="symbolic_len_and_int")
    assert not {"len", "int", "float"} & set(globals())
    assert type(math).__name__ == "module"


def test_functions_that_read_values(agrees):
    def model(x, labels):
        same = torch.full((), x.equal(x.abs())), torch.full((), torch.allclose(x, x.round()))
        return same, F.one_hot(labels), F.one_hot(labels, x.shape[0] + 3), x.narrow(0, labels[0], 2)

    examples = (randn(5), torch.tensor([1, 2])), (torch.ones(7), torch.tensor([4, 0]))
    fires = "equal_as_graph allclose_as_graph one_hot_any_width narrow_at_tensor"
    agrees(model, *examples, fires=fires)


def test_distributions(agrees):
    def model(x):
        a, b, p = x.exp(), x.flip(0).exp(), x.sigmoid()
        joint = distributions.MultivariateNormal(x, a.diag_embed() + 0.1)
        return {
            "normal": distributions.Normal(x, a).icdf(p),
            "beta": distributions.Beta(a, b).log_prob(p),
            "gamma": distributions.Gamma(a, b).entropy(),
            "categorical": distributions.Categorical(logits=x).log_prob(x.argmax(1)),
            "divergence": distributions.kl_divergence(*map(distributions.Dirichlet, (a, b))),
            "joint": joint.log_prob(p),
        }

    agrees(model, randn(2, 3), randn(5, 3), fires="distribution_unvalidated", atol=1e-4)
    with pytest.raises(ValueError, match="scale"):
        distributions.Normal(0.0, -1.0, validate_args=True)


def test_numpy_in_forward(agrees):
    def model(x):
        a = x.detach().cpu().numpy()
        a = np.where(a > 0, np.sqrt(np.abs(a)), np.float32(2) * a[:, ::-1]) + np.arange(3)
        joined = np.concatenate([a, a.mean(axis=1, keepdims=True)], axis=1).astype(np.float32)
        return torch.from_numpy(joined), torch.tensor(np.argsort(a), dtype=torch.int32)

    agrees(model, randn(2, 3), randn(5, 3), fires="array_of_traced_tensor tensor_of_traced_array")


def test_numpy_that_torch_lacks_is_refused_by_name(agrees):
    with pytest.raises(mmrewrite.ExportError, match=r"numpy\.unwrap"):
        agrees(lambda x: torch.from_numpy(np.unwrap(x.numpy())), randn(4))


def test_sizes_as_numbers(agrees):
    def model(x):
        n = x.shape[0]
        counts = int(n * 0.7), round(n / 4), math.ceil(n * 1.1)
        return [torch.arange(k) for k in counts], x.new_tensor([[n, 2]]), x / np.sqrt(n)

    fires = "round_sizes_in_float64 tensor_of_traced_numbers methods_of_sizes"
    agrees(model, *map(randn, (9, 6, 10, 50, 90, 170)), fires=fires)


def test_logarithms_round_as_in_python(agrees):
    def model(x):
        n = x.shape[0]
        logs = math.log(n), log2(n), math.log10(n), math.log(n, 2), math.log(n, 10), math.log(n, 5)
        whole = [rounding(value) for value in logs for rounding in (int, math.ceil)]
        whole += math.isqrt(n), (n - 1).bit_length(), int(np.ceil(np.log2(n / 3 + 1)))
        return torch.tensor(whole)

    sizes = 7, *range(1, 130), 624, 625, 999, 1000, 1001, 4096, 4097, 15625, 10**6, 2**20
    agrees(model, *map(torch.empty, sizes), fires="symbolic_len_and_int bit_length_of_size")
    assert log2 is math.log2


def test_math_on_sizes_and_values(agrees):
    def model(x):
        n, mean = x.shape[0], x.mean().item()
        names = "exp expm1 log1p sin cos tan asin acos atan sinh cosh tanh erf fabs sqrt"
        numbers = [math.exp(mean), math.pow(n, -0.5), math.hypot(n, 2), np.log(n), np.cos(n)]
        numbers += [getattr(math, name)(1 / (n + 1)) for name in names.split()]
        flags = math.isnan(mean), math.isinf(mean), math.isfinite(mean)
        return [x * number for number in numbers], [torch.full((), flag) for flag in flags]

    edges = (torch.full((2,), value) for value in (math.nan, -math.inf, 0.0))
    agrees(model, randn(5), randn(1), randn(12), *edges, fires="methods_of_sizes")


def test_a_float64_value_is_rounded_as_float64(agrees):
    values = (torch.tensor([value], dtype=torch.float64) for value in (1.5, 3 - 1e-12, 3.0))
    agrees(lambda x: torch.arange(int(x.item())), *values)


def test_operators_of_python_on_sizes(agrees):
    def model(x):
        n = x.shape[0]
        assert f"{n:d} rows, at most {x.max().item():.3f}"
        bits = n >> 1, n << 2, n & 6, n | 1, (3 - n) >> 1, 1 << (n - 1).bit_length()
        return torch.tensor([*bits, *divmod(n, 3), *divmod(20, n)])

    agrees(model, *map(randn, (7, 1, 2, 8, 9, 30)), fires="bits_of_sizes methods_of_sizes")
    assert not {"log", "__divmod__", "__format__"} & vars(torch.SymInt).keys()


def test_numpy_arrays_of_dynamic_size(agrees):
    def model(x):
        n = x.shape[0]
        arrays = [
            np.triu(np.ones((n, n)), 1).astype("uint8"),
            np.zeros(n, dtype=int),
            np.eye(n, k=1),
        ]
        arrays += [np.arange(n), np.arange(1, n + 1, 0.5), np.tri(n, 3), np.full((2, n), 7)]
        arrays += [np.linspace(-3, 1, n), np.linspace(-3, 1, n, endpoint=False, dtype=np.int32)]
        arrays += [np.array([[n, 2.5]]), np.tanh(np.asarray(x)), np.ones(2)]
        twin = np.array(x)
        twin[0] = 0
        return [torch.from_numpy(array) for array in (*arrays, twin)], x + 1

    agrees(model, *map(randn, (5, 1, 8)), fires="symbolic_len_and_int")
    assert type(np).__name__ == "module"


@functools.lru_cache
def ramp(n):
    return torch.arange(n) / 2


class Cached(torch.nn.Module):
    @staticmethod
    @functools.cache
    def ones(n):
        return torch.ones(n).cumsum(0)

    def forward(self, x):
        return x + ramp(x.shape[0]) * self.ones(x.shape[0])


def test_an_lru_cache_is_left_out_and_put_back(agrees):
    agrees(Cached(), *map(randn, (5, 1, 8)), fires="symbolic_len_and_int")
    assert ramp.cache_info().currsize == Cached.ones.cache_info().currsize == 3


def test_a_size_as_a_key_is_refused(agrees):
    scales = {5: 2.0}
    with pytest.raises(mmrewrite.ExportError, match=r"(?s)scales\.get.*key of a dict"):
        agrees(lambda x: x * scales.get(x.shape[0], 1.0), randn(4), randn(5))


def test_a_deep_copy_is_a_tensor_of_its_own(agrees):
    def model(x):
        twin = copy.deepcopy({"x": x})["x"]
        twin[0] = 0
        return x + 1, twin

    agrees(model, randn(3), randn(5), fires="deep_copy_as_clone")


def test_addresses_can_be_compared(agrees):
    def model(x, y):
        pairs = (x, x.view(-1)), (x, y), (x[0], x[1]), (x[1], x[1:])
        return [a * 2 if a.data_ptr() == b.data_ptr() else -a for a, b in pairs]

    examples = ((randn(n, 3), randn(n, 3)) for n in (3, 2, 5))
    agrees(model, *examples, fires="address_for_comparing")


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
def test_a_mask_of_bytes(agrees):
    def model(x):
        y, mask = x.clone(), (x > 0).byte() * 3
        y[mask] = x[mask] * 2
        return y, x[:, mask[0]]

    agrees(model, randn(2, 4), randn(5, 3), -torch.ones(1, 2), fires="byte_mask_as_bool")


def test_a_tensor_from_a_list_of_tensors(agrees):
    def model(x):
        return torch.as_tensor([x.argmax(), x.shape[0]]), torch.as_tensor([[x[:1], 2]])

    agrees(model, randn(3), randn(1), randn(6), fires="tensor_of_traced_numbers")


def test_unravel_index(agrees):
    def model(x):
        return torch.unravel_index(x.flatten(1).argsort().int(), x.shape[1:])

    agrees(model, randn(2, 3, 4), randn(2, 1, 5), randn(2, 6, 1), fires="unravel_any_shape")


def test_transforms_of_a_computed_length(agrees):
    def model(x):
        longer, shorter = (2 ** math.ceil(log2(x.shape[0] * k)) for k in (2, 1))
        spectrum = torch.fft.rfft(x, n=longer, dim=0)
        cropped = torch.fft.ifft(torch.fft.fft(x.T, shorter // 2 + 1), shorter, norm="ortho")
        return torch.fft.irfft(spectrum * spectrum.conj(), longer, 0), cropped.abs()

    examples = (randn(n, 2) for n in (7, 1, 8, 9))
    agrees(model, *examples, fires="transform_of_computed_length", atol=1e-4)
