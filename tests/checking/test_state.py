"""A model that remembers its calls is refused, unless its state is an input and an output."""

import pytest
import torch
from torch import nn

import mmrewrite

pytestmark = pytest.mark.usefixtures("no_rules")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))
        self.previous, self.count = None, 0


class Sums(Stateful):
    def forward(self, x):
        self.total += x
        return self.total * 2


class SlowAverage(Stateful):
    def forward(self, x):
        self.total.lerp_(x, 1e-7)
        return x - self.total


class Differences(Stateful):
    def forward(self, x):
        previous = x if self.previous is None else self.previous
        self.previous = x
        return x - previous


class WarmsUp(Stateful):
    def forward(self, x):
        self.count += 1
        return x * 2 if self.count > 5 else x


class Scratch(Stateful):
    def forward(self, x):
        self.count += 1
        self.total.copy_(x)
        return self.total * 2


@pytest.mark.parametrize(
    "kind, line",
    [
        (Sums, "self.total += x"),
        (SlowAverage, "self.total.lerp_"),
        (Differences, "self.previous = x"),
        (WarmsUp, "self.count += 1"),
    ],
)
def test_state_that_reaches_the_result_is_refused(deploy, kind, line):
    model = kind()
    with pytest.raises(mmrewrite.MismatchError, match="keeps state") as caught:
        deploy(model, torch.rand(3))
    assert line in str(caught.value) and "stateful=True" in str(caught.value)
    assert not model.total.any() and model.previous is None and model.count == 0


@pytest.mark.parametrize(
    "kind, line", [(Sums, "self.total += x"), (Differences, "self.previous = x")]
)
def test_the_line_is_named_through_a_lambda_too(deploy, kind, line):
    model = kind()
    with pytest.raises(mmrewrite.MismatchError, match="stateful=True") as caught:
        deploy(lambda x: model(x) + 1, torch.rand(3))
    assert line in str(caught.value)
    assert not model.total.any() and model.previous is None


def test_state_in_a_closure_is_named(deploy):
    calls = 0

    def step(x):
        nonlocal calls
        calls += 1
        return x * calls

    with pytest.raises(mmrewrite.MismatchError, match=r"(?s)calls \+= 1.*stateful=True"):
        deploy(step, torch.rand(3))


def test_state_that_does_not_is_harmless(deploy):
    assert deploy(Scratch(), torch.rand(3)).report.status == "passed"
    assert deploy(nn.ReLU(inplace=True), torch.randn(9)).report.status == "passed"


def test_a_changed_input_is_refused_unless_it_is_returned(deploy):
    x, state = torch.rand(3), torch.zeros(3)
    with pytest.raises(mmrewrite.MismatchError, match=r"(?s)input state in place.*state\.add_"):
        deploy(lambda x, state: state.add_(x) * 2, x, state)
    result = deploy(lambda x, state: (state.add_(x) * 2, state), x, state)
    assert not state.any()
    runner = mmrewrite.load(result.work_dir)
    runner(x, state)
    torch.testing.assert_close(runner(x, state)[0], x * 4)


class Average(nn.Module):
    def __init__(self, rate, read):
        super().__init__()
        self.rate, self.read, self.level = rate, read, torch.tensor([2.0])

    def forward(self, x):
        self.level = self.level * self.rate
        return x * self.read(self.level)


@pytest.mark.parametrize(
    "model", [Average(0.99999, torch.clone), Average(1.5, lambda level: level.clamp(max=1))]
)
def test_an_attribute_that_moves_slowly_or_past_a_limit(deploy, model):
    with pytest.raises(mmrewrite.MismatchError, match="keeps state between calls in level"):
        deploy(model, torch.randn(3))


def test_an_attribute_that_moves_and_is_not_read(deploy):
    assert deploy(Average(1.5, lambda level: 2), torch.randn(3)).report.status == "passed"
