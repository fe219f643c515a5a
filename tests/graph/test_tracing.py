"""A trace computes what the model does, on other inputs too, or says why it can't."""

import copy
import dataclasses
import inspect
import io
import math
import random
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmrewrite.graph import (
    AttrSource,
    Constant,
    GetItemSource,
    GlobalSource,
    GraphError,
    LocalSource,
    TracedModule,
    trace_module,
)

ANCHORS = torch.arange(4.0)
TABLES = {"scale": [torch.full((4,), 2.0)]}
Pair = namedtuple("Pair", "first second")


class Function(nn.Module):
    """Runs `function(self, *args)`, with the keywords for members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, *more):
        return self.function(self, x, *more)


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def write_through_view(self, x):
    y = x * 2
    y[:, 0].add_(1)
    y[:, 1:3] *= 3
    return y


def fill(self, x):
    out = x.new_zeros(x.shape[0], 2)
    row = out[0]
    out[:, 1] = x.sum(1)
    return row + 0, out


def fill_numpy_zeros(self, x):
    return torch.from_numpy(np.zeros(4, "float32")).add_(x[0])


def without_gradients(self, x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale


SAME_AT_ANY_SIZE = {
    "view": lambda _, x: x.view(x.shape[0], 2, -1).reshape(*x.shape[:1], x.size(-1)),
    "arithmetic": lambda _, x: x * (x.shape[0] // 2 + 1) / x.numel() ** 0.5,
    "factory": lambda _, x: torch.arange(x.size(0), device=x.device) + torch.ones(x.shape).sum(1),
    "slices": lambda _, x: x[: x.shape[0] - 1, None, ..., ::2],
    "isinstance": lambda _, x: x + (x.shape[0] if isinstance(x.shape[0], int) else 0),
    "item": lambda _, x: x * x.max().item(),
    "mask": lambda _, x: x[x > 0],
    "operators": lambda _, x: (1 - x) ** 2 // 2 % 3 + (~(x > 0)) + 2 / x + x.T.T,
    "named results": lambda _, x: x.max(1).indices,
    "structures": lambda _, x: {"a": Pair(x + 1, [x, None]), "n": x.shape[0]},
    "infinities": lambda _, x: x.masked_fill(x > 0, -math.inf).clamp(min=np.float32(-2)),
    "operator": lambda _, x: torch.ops.aten.add.Tensor(x, torch.linalg.norm(x)),
    "pooling": lambda _, x: F.max_pool1d(x[None], 2),
    "globals": lambda _, x: x * TABLES["scale"][0] + ANCHORS,
    "view write": write_through_view,
    "fill": fill,
    "numpy": fill_numpy_zeros,
    "no_grad": without_gradients,
}


@pytest.mark.parametrize("name", SAME_AT_ANY_SIZE)
def test_agrees_at_other_sizes(name):
    model = nn.Sequential(nn.Linear(4, 4), Function(SAME_AT_ANY_SIZE[name]))
    traced = trace_module(model, torch.randn(3, 4))
    traced.graph.compile()
    forms = [traced, traced.flatten(), copy.deepcopy(traced), saved_and_loaded(traced)]
    forms.append(trace_module(traced, torch.randn(3, 4)))
    for x in (torch.randn(3, 4), torch.randn(7, 4)):
        for form in forms:
            assert_close(form(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x + 1 if x.shape[0] > 2 else x,
        lambda _, x: sum(x[i] for i in range(x.shape[0])),
        lambda _, x: torch.stack([row * 2 for row in x]),
        lambda _, x: x * len(x),
        lambda _, x: x / math.sqrt(x.shape[0]),
        lambda _, x: x + torch.Tensor(x.shape[0], 4).zero_(),
        lambda _, x: x * int(torch.tensor(x.shape)[0]),
    ],
)
def test_a_size_that_python_used_is_checked(function):
    model, x = Function(function), torch.randn(3, 4)
    traced = trace_module(model, x)
    traced.graph.compile()
    assert_close(traced(x + 1), model(x + 1))
    with pytest.raises(GraphError, match=rf"test_tracing.py:{function.__code__.co_firstlineno}"):
        traced(torch.randn(2, 4))


def test_a_rank_or_dtype_that_was_read_is_checked():
    traced = trace_module(Function(lambda _, x: torch.ones(x.shape, dtype=x.dtype)), torch.ones(2))
    with pytest.raises(GraphError, match=r"x\.ndim"):
        traced(torch.ones(2, 2))
    with pytest.raises(GraphError, match=r"x\.dtype"):
        traced(torch.ones(2).double())


def swallow(self, x):
    try:
        return x + 1 if x.sum() > 0 else x
    except Exception:
        return x


@torch.jit.script
def scripted(x):
    return x.tanh()


def in_another_thread(self, x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x * 2))
    thread.start()
    thread.join()
    return found[0] + 1


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, 0),
        (lambda _, x: x if x.sum().item() > 0 else -x, 0),
        (lambda _, x: x[: int(x.argmax())], 0),
        (lambda _, x: x if torch.equal(x, -x) else -x, 0),
        (lambda _, x: x if x[x > 0].numel() else -x, 0),
        (lambda _, x: x if len(x.nonzero()) else -x, 0),
        (lambda _, x: x if torch.rand(()) < 0.5 else -x, 0),
        (lambda _, x: torch.from_numpy(x.detach().numpy()), 0),
        (lambda _, x: x if torch.zeros(4).copy_(x[0]).any() else -x, 0),
        (swallow, 2),
        (in_another_thread, 5),
    ],
)
def test_dependence_on_data_is_refused_with_its_line(function, line):
    with pytest.raises(
        GraphError, match=f"test_tracing.py:{function.__code__.co_firstlineno + line} "
    ):
        trace_module(nn.Sequential(Function(function)), torch.randn(3, 4))


def test_a_scripted_function_is_never_taken_for_a_constant():
    model = Function(lambda _, x: scripted(x) + 1)
    try:
        traced = trace_module(model, torch.randn(3))
    except GraphError as error:
        assert "TorchScript" in str(error)
    else:
        assert_close(traced(torch.ones(3)), model(torch.ones(3)))


def test_a_draw_from_python_is_warned_of():
    with pytest.warns(UserWarning, match="random numbers"):
        trace_module(Function(lambda _, x: x * random.random()), torch.ones(2))


def test_the_models_own_failure_is_located():
    with pytest.raises(GraphError, match=r"fails on its example at .*test_tracing.py:\d+"):
        trace_module(Function(lambda _, x: x.view(5)), torch.ones(2))
    with pytest.raises(GraphError, match=r"takes an nn\.Module"):
        trace_module(torch.relu, torch.ones(2))


@dataclasses.dataclass
class Batch:
    image: torch.Tensor
    label: str


class Structured(nn.Module):
    def forward(self, batch, extras, double=False, mask=None, **rest):
        total = batch.image + extras["a"] + extras["b"][0] + rest["bias"]
        return Batch(total * 2 if double else total, batch.label)


def test_structured_arguments_keep_their_names_and_sources():
    def call(module, **changes):
        x = torch.arange(2.0)
        return module(Batch(x, "cat"), {"b": [x], "a": x}, **{"double": True, "bias": x, **changes})

    traced = call(lambda *args, **kwargs: trace_module(Structured(), *args, **kwargs))
    assert inspect.signature(traced.forward) == inspect.signature(Structured().forward)
    assert call(traced).image.tolist() == [0, 8] and call(traced).label == "cat"
    assert [node.source for node in traced.graph.inputs[:2]] == [
        AttrSource(LocalSource("batch"), "image"),
        GetItemSource(GetItemSource(LocalSource("extras"), "b"), 0),
    ]
    with pytest.raises(GraphError, match="double was True"):
        call(traced, double=False)
    with pytest.raises(GraphError, match="mask was None"):
        call(traced, mask=torch.ones(2))


def test_weights_and_constants_say_where_they_came_from():
    model = Function(
        lambda self, x: x * self.layers[0].weight + ANCHORS * TABLES["scale"][0],
        layers=nn.ModuleList([nn.LayerNorm(4)]),
    )
    exprs = trace_module(model, torch.ones(4)).graph.exprs()
    assert str(exprs[0].outputs[0].source) == "self.layers[0].weight"
    assert [expr.source for expr in exprs if isinstance(expr, Constant)] == [
        GlobalSource("ANCHORS"),
        GetItemSource(GetItemSource(GlobalSource("TABLES"), "scale"), 0),
    ]


def test_it_trains_like_the_model_and_leaves_that_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Function(without_gradients))
    x, before = torch.randn(6, 4), copy.deepcopy(model.state_dict())
    traced = trace_module(model, x)
    forms = [traced, traced.flatten(), copy.deepcopy(model)]
    for form in forms:
        form(x).pow(3).sum().backward()
        torch.optim.SGD(form.parameters(), 0.1).step()
    for form in forms:
        assert_close(form.state_dict(), forms[-1].state_dict())
    assert_close(model.state_dict(), before)
    assert all("training" in vars(module) for module in model.modules())


def test_dropout_follows_the_mode():
    model = Function(
        lambda self, x: x + F.dropout(self.drop(x), 0.5, self.training), drop=nn.Dropout()
    )
    x = torch.randn(50)
    traced = trace_module(nn.Sequential(model).eval(), x)
    for form in (traced, traced.flatten(), trace_module(traced, x)):
        for mode in (True, False):
            torch.manual_seed(0)
            expected = model.train(mode)(x)
            torch.manual_seed(0)
            assert_close(form.train(mode)(x), expected)


def test_a_branch_on_the_mode_is_checked():
    model = Function(lambda self, x: F.dropout(x, training=True) * 2 if self.training else x)
    with pytest.raises(GraphError, match="training flag"):
        trace_module(model, torch.ones(2)).eval()(torch.ones(2))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        previous = self.last
        self.last = x * 1
        x.mul_(2)
        return previous + self.calls


def test_effects_survive_dead_code_removal():
    model = Function(
        lambda self, x: (self.counter(x), self.counter(x), x + 1)[1:], counter=Counter()
    )
    traced = trace_module(model, torch.ones(2))
    assert model.counter.calls == 0
    flat = traced.flatten()
    traced.graph.compile()
    flat.graph.compile()
    for step in range(3):
        inputs = [torch.full((2,), step + 1.0) for _ in range(3)]
        results = [form(x) for form, x in zip((model, traced, flat), inputs, strict=True)]
        assert_close(results[1:], results[:1] * 2)
        assert_close(inputs[1:], inputs[:1] * 2)


def stash(self, x):
    self.kept = x.sin()
    return x.cos()


def hooked():
    seen, layer = [], nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, args, out: seen.append(out * 2))
    return Function(lambda self, x: self.body(x) + seen.pop(), body=nn.Sequential(layer, nn.ReLU()))


def tied():
    first, second = nn.Linear(4, 4), Function(lambda self, x: x @ self.weight)
    second.weight = first.weight
    return nn.Sequential(first, second, first)


def resize_pool(self, x):
    self.pool.kernel_size = (x.shape[0],)
    return self.pool(x.T)


AWKWARD = {
    "value left on a child": lambda: Function(
        lambda self, x: self.child(x) + self.child.kept, child=Function(stash)
    ),
    "hook": hooked,
    "tied weights": tied,
    "two calls that differ": lambda: Function(
        lambda self, x: self.child(x, True) + self.child(x, False),
        child=Function(lambda _, x, flip: -x.exp() if flip else x),
    ),
    "one tensor twice": lambda: Function(
        lambda self, x: self.child(x, x), child=Function(lambda _, x, y: x - 2 * y)
    ),
    "size and dict as arguments": lambda: Function(
        lambda self, x: self.child(OrderedDict(a=x), x.shape[0], x.device),
        child=Function(lambda _, d, n, device: d["a"] * torch.ones(n, 1, device=device).cumsum(0)),
    ),
    "list changed by a child": lambda: Function(
        lambda self, x: (self.child(items := [x]), items[0] * items[1])[1],
        child=Function(lambda _, items: items.append(items[0] + 1)),
    ),
    "child named flatten": lambda: Function(
        lambda self, x: self.flatten(x), flatten=nn.Linear(4, 2)
    ),
    "child named self": lambda: (
        model := Function(lambda self, x: self.other(self.self(x)), other=nn.Tanh()),
        model.add_module("self", nn.Linear(4, 2)),
    )[0],
    "layer changed while running": lambda: Function(resize_pool, pool=nn.AvgPool1d(1)),
    "layer lent other weights": lambda: Function(
        lambda self, x: torch.func.functional_call(self.layer, {"bias": x[0]}, x),
        layer=nn.Linear(4, 4),
    ),
    "temporary layer": lambda: Function(lambda _, x: nn.Softmax(1)(x)),
    "lock": lambda: Function(lambda _, x: x + 1, lock=threading.Lock()),
    "recurrent": lambda: Function(lambda self, x: self.rnn(x)[1][0], rnn=nn.LSTM(4, 2)),
    "a layer alone": lambda: nn.Linear(4, 2),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models(name):
    model, x = AWKWARD[name](), torch.randn(5, 4)
    traced = trace_module(model, torch.randn(3, 4))
    for form in (traced, traced.flatten(), saved_and_loaded(traced)):
        assert_close(form(x), model(x))
        assert len(list(form.parameters())) == len(list(model.parameters()))


def test_each_submodule_has_its_own_graph_and_flag():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), Function(lambda _, x: -x)).eval())
    traced = trace_module(model, torch.ones(4))
    assert isinstance(traced[0][1], TracedModule) and type(traced[0][0]) is nn.Linear
    assert [m.training for m in traced.modules()] == [m.training for m in model.modules()]
    assert "neg = x.neg()  # float32[4], test_tracing.py:" in str(traced[0][1].graph)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_an_autograd_function_keeps_its_backward():
    bound = StraightThrough.apply
    traced = trace_module(Function(lambda _, x: bound(x) * 1), torch.ones(2))
    x = torch.tensor([0.3, 1.6], requires_grad=True)
    traced(x).sum().backward()
    assert x.grad.tolist() == [1, 1]
    assert traced.graph.get_function_by_type(StraightThrough.apply).as_count() == 1


def test_a_long_graph_can_be_copied_and_saved():
    def chain(self, x):
        for _ in range(1500):
            x = x + 1
        return x

    traced = trace_module(Function(chain), torch.zeros(1))
    assert saved_and_loaded(copy.deepcopy(traced))(torch.zeros(1)) == 1500


def test_torch_export_keeps_the_batch_variable():
    model = nn.Sequential(nn.Linear(4, 4), Function(SAME_AT_ANY_SIZE["view"]))
    traced, x = trace_module(model, torch.randn(3, 4)), torch.randn(9, 4)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(traced, (torch.randn(3, 4),), dynamic_shapes=shapes)
    assert_close(program.module()(x), model(x))


def test_tensors_in_slots_are_inputs_and_an_unset_field_is_no_obstacle():
    class Slotted:
        __slots__ = ("x",)

        def __init__(self, x):
            self.x = x

    @dataclasses.dataclass
    class Result:
        y: torch.Tensor
        later: int = dataclasses.field(init=False)

    class Doubling(nn.Module):
        def forward(self, given):
            return Result(given.x * 2)

    traced = trace_module(Doubling(), Slotted(torch.ones(2)))
    assert traced(Slotted(torch.full((2,), 3.0))).y.tolist() == [6, 6]
