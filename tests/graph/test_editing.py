"""Searching and editing."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mmrewrite.graph import CallMethod, GraphError, LocalSource, trace_module

X = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.act(self.linear(x))
        y += torch.sin(x)
        return torch.tanh(y)


@pytest.fixture
def block():
    return Block().eval()


def find(graph, function):
    return graph.get_function_by_type(function).as_unique()


def test_search_goes_through_nested_graphs():
    graph = trace_module(nn.Sequential(Block(), Block()), X).graph
    assert graph.get_function_by_type(torch.sin).as_count() == 2
    assert graph.get_function_by_type(torch.sin, recursive=False).as_list() == []
    assert graph.get_method_by_type("__iadd__").as_count() == 2
    assert graph.get_method_by_type(torch.Tensor.add_).as_count() == 2
    assert graph.get_module_by_type(Block).as_count() == 2
    assert graph.get_module_by_type((nn.Linear, nn.ReLU)).as_count() == 4
    assert graph.get_node_by_name("*.linear_out").as_count() == 2
    node = graph.get_node_by_name("1.linear_out").as_unique()
    assert (node.shape, node.dtype, node.source) == ((5, 4), torch.float32, None)
    assert node.location.endswith(f"test_editing.py:{Block.forward.__code__.co_firstlineno + 1}")
    assert isinstance(node.expr, CallMethod) and isinstance(node.users[0].module, nn.ReLU)
    with pytest.raises(GraphError, match="2 matches"):
        graph.get_module_by_type(Block).as_unique()
    with pytest.raises(GraphError, match=r"Did you mean '1\.linear_out'"):
        graph.get_node_by_name("1.liner_out").as_unique()


def test_editing_one_instance_leaves_the_other_alone():
    model = nn.Sequential(Block(), Block())
    traced = trace_module(model, X)
    before = copy.deepcopy(traced)
    tanh = find(traced[1].graph, torch.tanh)
    traced[1].graph.replace_node({tanh.outputs[0]: tanh.inputs[0]})
    traced.graph.compile()
    assert_close(traced(X).tanh(), model(X))
    assert_close(traced[0](X), model[0](X))
    assert_close(before(X), model(X))


def test_nested_nodes_can_be_edited_from_the_outermost_graph():
    model = nn.Sequential(Block(), Block())
    traced = trace_module(model, X)
    graph = traced.graph
    first, second = (call.outputs[0] for call in graph.get_function_by_type(torch.tanh))
    with pytest.raises(GraphError, match="another graph"):
        graph.replace_node({first: first.expr.inputs[0], second: first})
    graph.replace_node({node: graph.insert_function(torch.neg, node) for node in (first, second)})
    assert_close(traced(X), -model[1](-model[0](X)))


def test_an_inserted_module_shares_its_weights_and_trains():
    block = nn.Sequential(nn.Linear(4, 4))
    traced, head = trace_module(block, X), nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
    graph = traced.graph
    graph.replace_node({graph.outputs[0]: graph.insert_function(head, graph.outputs[0])})
    graph.compile()
    assert head[1].num_batches_tracked == 0 and graph.outputs[0].shape == (5, 2)
    assert_close(traced.flatten()(X), head(block(X)))
    traced(X).pow(3).sum().backward()
    assert head[0].weight.grad is not None


def test_several_inputs_and_outputs_made_later_than_their_use(block):
    traced = trace_module(block, X)
    graph = traced.graph
    hidden, wave = (
        graph.get_module_by_type(nn.Linear).as_unique().outputs[0],
        find(graph, torch.sin),
    )
    low, high = graph.insert_function(
        lambda a, b, gap: (torch.minimum(a, b), torch.maximum(a, b) + gap), hidden, wave, gap=0.5
    )
    graph.replace_node({hidden: low, wave.outputs[0]: high})
    graph.compile()
    a, b = block.linear(X), X.sin()
    assert_close(traced(X), (torch.minimum(a, b).relu() + torch.maximum(a, b) + 0.5).tanh())


def test_an_inserted_function_sees_sizes_constants_and_real_values(block):
    traced, offset = trace_module(block, X), torch.arange(4.0)
    graph = traced.graph
    size = graph.insert_function(lambda x: x.shape[0], graph.inputs[0])
    square = graph.insert_function(
        lambda y, n: (y + offset).T @ (y + offset) / n + torch.eye(4), graph.outputs[0], size
    )
    graph.reset_outputs(graph.insert_function(torch.linalg.cholesky, square))  # fails on ones
    y = block(X[:3]) + offset
    assert_close(traced(X[:3]), torch.linalg.cholesky(y.T @ y / 3 + torch.eye(4)))


def test_an_in_place_layer_can_be_bypassed_or_replaced(block):
    for function in (None, F.gelu):
        traced = trace_module(block, X)
        graph = traced.graph
        act = graph.get_module_by_type(nn.ReLU).as_unique()
        new = graph.insert_function(function, act.inputs[1]) if function else act.inputs[1]
        graph.replace_node({act.outputs[0]: new})
        graph.compile()
        hidden = block.linear(X)
        assert_close(traced(X), ((function(hidden) if function else hidden) + X.sin()).tanh())
        assert graph.get_module_by_type(nn.ReLU).as_count() == 0


def test_a_bypass_never_lets_a_write_reach_the_input(block):
    traced, x = trace_module(block, X), X.clone()
    linear = traced.graph.get_module_by_type(nn.Linear).as_unique()
    traced.graph.replace_node({linear.outputs[0]: linear.inputs[1]})
    assert_close(traced(x), (X.relu() + X.sin()).tanh())
    assert_close(x, X)


def test_an_added_output_is_the_value_before_it_is_overwritten(block):
    traced = trace_module(block, X)
    traced.graph.add_output(traced.graph.get_node_by_name("linear_out").as_unique())
    traced.graph.add_output(find(traced.graph, torch.sin).outputs[0])
    assert_close(traced(X), (block(X), block.linear(X), X.sin()))


def test_inputs_and_outputs_can_be_added_and_reset(block):
    traced = trace_module(block, X)
    graph = traced.graph
    raw = graph.add_input(torch.zeros(5, 4, dtype=torch.uint8), "raw")
    graph.replace_node({graph.inputs[0]: graph.insert_function(lambda t: t / 255, raw)})
    graph.reset_inputs(raw)
    graph.reset_outputs({"out": graph.outputs[0]})
    pixels = torch.randint(256, (2, 4), dtype=torch.uint8)
    assert graph.inputs[0].source == LocalSource("raw")
    assert_close(traced(raw=pixels), {"out": block(pixels / 255)})
    graph.reset_inputs(find(graph, torch.tanh).inputs)
    assert len(graph.exprs()) == 1
    assert_close(traced(X), {"out": X.tanh()})


def test_shapes_follow_an_edit():
    traced = trace_module(nn.Sequential(Block(), Block()), X)
    graph = traced.graph
    graph.replace_node({graph.inputs[0]: graph.insert_function(lambda t: t[:2], graph.inputs[0])})
    graph.compile()
    assert find(traced[1].graph, torch.sin).outputs[0].shape == (2, 4)
    graph.replace_node({graph.inputs[0]: graph.insert_function(lambda t: t.T, graph.inputs[0])})
    with pytest.warns(UserWarning, match="fails on its example"):
        graph.compile()


def test_watching():
    model = nn.Sequential(Block(), Block())
    traced = trace_module(model, X)
    node = traced.graph.get_node_by_name("1.linear_out").as_unique()
    with traced.graph.watch(node) as values:
        traced(X)
    traced(-X)
    assert_close(values[node], model[1].linear(model[0](X)))


def test_an_edit_that_would_corrupt_the_graph_is_refused(block):
    traced, other = trace_module(block, X), trace_module(nn.Sequential(block), X)
    graph = traced.graph
    dropped = graph.insert_function(torch.neg, graph.inputs[0])
    graph.compile()
    hidden, act = (graph.get_node_by_name(name).as_unique() for name in ("linear_out", "act_out"))
    wave, foreign = find(graph, torch.sin).outputs[0], other.graph.inputs[0]
    text = str(graph)
    edits = {
        "tanh is computed from every use of linear_out": lambda: graph.replace_node(
            {hidden: graph.outputs[0]}
        ),
        "cycle: .*act_out": lambda: graph.replace_node({hidden: wave, graph.inputs[0]: act}),
        "input_1 .* another graph": lambda: graph.replace_node({wave: hidden, act: foreign}),
        "another graph": lambda: graph.insert_function(torch.add, hidden, foreign),
        "neg was dropped": lambda: graph.add_output(dropped),
        "branch on data": lambda: graph.insert_function(lambda t: t if t.any() else -t, hidden),
        "still need the input x, by way of sin": lambda: graph.reset_inputs(hidden),
        "flatten": lambda: other[0].graph.add_output(other[0].graph.inputs[0]),
        "Expected a node": lambda: graph.reset_outputs([X]),
    }
    for message, edit in edits.items():
        with pytest.raises(GraphError, match=message):
            edit()
        assert str(graph) == text
    assert_close(traced(X), block(X))
