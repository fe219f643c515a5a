"""A mismatch is told at once, and its cause is found: the line, every guard, or the operator."""

import logging
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mmrewrite
from mmrewrite import MismatchError
from mmrewrite.backends.base import register_backend
from mmrewrite.backends.onnxruntime.backend import OnnxRuntime
from mmrewrite.checking import blame
from mmrewrite.core.catalog import BACKENDS
from mmrewrite.core.progress import listening
from mmrewrite.core.time_limits import SEARCH_VARIABLE, check_deadline, time_budget

ROWS = [{0: "n"}]


def mismatch(deploy, model, x=None, **options):
    with pytest.raises(MismatchError) as caught:
        deploy(model, torch.randn(6, 4) if x is None else x, **options)
    return caught.value


def scaled_by_the_examples_size(x):
    y = F.conv1d(x.T[None], torch.ones(2, 4, 1), stride=2).reshape(2, -1)
    steps = np.linspace(0, 1, x.shape[0]).sum()
    z = y / (6 if torch.compiler.is_exporting() else x.shape[0])
    return F.conv1d(z[None] + steps, torch.ones(2, 2, 1))


def test_the_first_line_that_differs_is_named_and_no_operator_that_made_a_guard(deploy):
    error = mismatch(deploy, scaled_by_the_examples_size, dynamic_axes=ROWS)
    assert error.stage == "capture" and "z = y / (6 if" in str(error)
    assert "conv1d" not in str(error) and "linspace" not in str(error)


def test_a_line_that_only_the_capture_runs_is_named(deploy):
    def model(x):
        if torch.compiler.is_exporting():
            x = x * 2
        return x.cos()

    assert ": x = x * 2" in str(mismatch(deploy, model))


def test_a_loop_that_is_right_is_passed_over(deploy):
    def model(x):
        total = x[0]
        for row in x:
            total = total * 0.5 + row
        scaled = total * (2 if torch.compiler.is_exporting() else 3)
        return scaled.cos()

    assert ": scaled = total" in str(mismatch(deploy, model, dynamic_axes=ROWS))


def test_a_random_number_from_python_is_named(deploy):
    def model(x):
        y = x * random.random()
        return y.tanh()

    text = str(mismatch(deploy, model))
    assert "y = x * random.random()" in text and "drawn once" in text
    assert "value_ranges" not in text


def test_the_guards_of_several_lines_are_listed_together(deploy):
    def model(x):
        rows = len(range(10)[:: x.shape[0]])
        columns = math.factorial(x.shape[1])
        return x * rows + columns

    text = str(mismatch(deploy, model, dynamic_axes=[{0: "n", 1: "m"}]))
    assert "n == 6" in text and "rows = len(" in text
    assert "m == 4" in text and "columns = math." in text


def wrong_kernel(model):
    for node in model.graph:
        node.op_type = "Sigmoid" if node.op_type == "Tanh" else node.op_type


def wrong_fusion(model):
    """Only where nothing else reads the value between the two operators."""
    for node in model.graph:
        if node.op_type == "Tanh" and not node.inputs[0].is_graph_output():
            node.op_type = "Sigmoid"


@pytest.mark.parametrize("spoil", [wrong_kernel, wrong_fusion])
def test_an_operator_that_the_backend_gets_wrong_is_named(deploy, monkeypatch, spoil):
    class Faulty(OnnxRuntime):
        def build(self, captured, folder, options):
            model = captured.onnx()
            kinds = [node.op_type for node in model.graph]
            spoil(model)
            artifact = super().build(captured, folder, options)
            for node, kind in zip(model.graph, kinds, strict=True):
                node.op_type = kind
            return artifact

    def model(x):
        y = x.sin() + 1
        z = y.tanh()
        return z.cumsum(0).cos()

    monkeypatch.setitem(BACKENDS, "faulty", None)
    register_backend("faulty", "onnx", Faulty)
    error = mismatch(deploy, model, backend="faulty", dynamic_axes=ROWS)
    assert error.stage == "runtime"
    assert "aten.tanh" in str(error) and ": z = y.tanh()" in str(error)


def doubled_in_the_file(x):
    return x * 2 if torch.compiler.is_exporting() else x


def test_the_mismatch_is_told_before_the_search(deploy, caplog):
    steps = []
    with listening(lambda label, *_: steps.append(label)):
        first = str(mismatch(deploy, doubled_in_the_file)).splitlines()[0]
    assert steps.index(f"{first} Looking for the cause.") < steps.index(
        "Finding the cause of a mismatch"
    )
    assert not caplog.records
    first = str(mismatch(deploy, doubled_in_the_file)).splitlines()[0]
    assert caplog.record_tuples == [
        ("mmrewrite", logging.WARNING, f"{first} Looking for the cause.")
    ]


def test_a_search_out_of_time_says_so_and_keeps_what_it_found(deploy, monkeypatch):
    monkeypatch.setattr(blame, "AFTERWARDS", 0)
    error = mismatch(deploy, doubled_in_the_file)
    assert error.stage == "capture" and "return x * 2 if" in str(error)
    assert "ran out of time while ruling out" in str(error)
    monkeypatch.setenv(SEARCH_VARIABLE, "1e-9")
    error = mismatch(deploy, doubled_in_the_file)
    assert "ran out of time" in str(error) and SEARCH_VARIABLE in str(error)
    assert error.evidence.is_dir()
    assert mmrewrite.export(torch.sin, torch.rand(2), work_dir=error.evidence / "next").files


def test_an_inner_budget_ends_with_the_outer_one():
    with time_budget(-1), time_budget(100) as inner:
        check_deadline()
    assert inner.ran_out
    with time_budget(100) as budget:
        check_deadline()
    assert not budget.ran_out
