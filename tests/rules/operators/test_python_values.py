import math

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

    fires = "round_sizes_in_float64 tensor_of_traced_numbers numpy_root_of_size"
    agrees(model, *map(randn, (9, 6, 10, 50, 90, 170)), fires=fires)
