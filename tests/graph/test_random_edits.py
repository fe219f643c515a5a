"""Random edits of random programs agree with the same edits of a list of eager steps."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mmrewrite.graph import GraphError, trace_module

UNARY = [torch.tanh, torch.sin, torch.neg, lambda a: a.view(a.shape[0], -1), lambda a: a.flip(1)]
BINARY = [torch.add, torch.mul, torch.maximum]
IN_PLACE = {torch.relu_: torch.relu, torch.cos_: torch.cos}


class Program(nn.Module):
    """`steps` maps a value's name to (function, names of its operands). "x" is the input."""

    def __init__(self, rng):
        super().__init__()
        self.layers, self.steps, names = nn.ModuleList(), {}, ["x"]
        for index in range(rng.randint(3, 12)):
            kind = rng.choice(["unary", "binary", "module", "in place"])
            function = rng.choice(BINARY if kind == "binary" else UNARY)
            if kind in ("module", "in place"):
                function = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
                self.layers.append(function)
            self.steps[f"v{index}"] = (function, rng.choices(names, k=2 if kind == "binary" else 1))
            if kind == "in place":  # the layers' result is overwritten, and has no other use
                self.steps[f"w{index}"] = (rng.choice(list(IN_PLACE)), [f"v{index}"])
            names.append(next(reversed(self.steps)))
        self.outputs = [names[-1], rng.choice(names)]

    def forward(self, x):
        values = {"x": x}
        for name, (function, operands) in self.steps.items():
            values[name] = function(*(values[item] for item in operands))
        return tuple(values[name] for name in self.outputs)


def evaluate(steps, name, values):
    if name not in values:
        function, operands = steps[name]
        values[name] = IN_PLACE.get(function, function)(
            *(evaluate(steps, n, values) for n in operands)
        )
    return values[name]


def computed_from(steps, name):
    found, pending = set(), [name]
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += steps[item][1] if item in steps else []
    return found


def edit(rng, graph, nodes, steps, outputs):
    old, other = rng.choices(list(nodes), k=2)
    if rng.random() < 0.2:
        graph.add_output(nodes[old])
        outputs.append(old)
        return
    new = other
    if rng.random() < 0.7:
        function = rng.choice([*UNARY, *BINARY, *IN_PLACE] if "x" not in (old, other) else BINARY)
        function = function if function not in IN_PLACE or steps[old][0] in BINARY else torch.tanh
        new, operands = f"new{len(steps)}", [old, other] if function in BINARY else [old]
        nodes[new] = graph.insert_function(function, *(nodes[name] for name in operands))
        steps[new] = (function, operands)
    try:
        graph.replace_node({nodes[old]: nodes[new]})
    except GraphError:
        assert old in computed_from(steps, new)
        return
    for name in set(steps) - computed_from(steps, new):
        steps[name] = (steps[name][0], [new if item == old else item for item in steps[name][1]])
    outputs[:] = [new if name == old else name for name in outputs]


@pytest.mark.parametrize("seed", range(100))
def test_random_edits(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = Program(rng)
    traced = trace_module(model, torch.randn(3, 4))
    graph = traced.graph
    made = [node for expr in graph.exprs() for node in expr.outputs if node.shape is not None]
    nodes = {"x": graph.inputs[0], **dict(zip(model.steps, made, strict=True))}
    steps, outputs = dict(model.steps), list(model.outputs)
    for _ in range(rng.randint(1, 8)):
        edit(rng, graph, nodes, steps, outputs)
        graph.fx.lint()
    x, before = torch.randn(3, 4), copy.deepcopy(traced)
    graph.compile()
    with torch.no_grad():
        expected = tuple(evaluate(steps, name, {"x": x}) for name in outputs)
        for form in (before, traced, traced.flatten()):
            assert_close(form(x.clone()), expected)
