"""The capture driver's log and its time budget."""

import gc

import pytest
import torch

import mmrewrite
from mmrewrite import ConfigError, ExportError, MismatchError
from mmrewrite.capture.driver import TIMEOUT_VARIABLE

ROWS = [{0: "n"}]


def on_size(x):
    return x * 2 if x.shape[0] > 5 else x - 1


def on_all(x):
    x = x if x.sum() > 0 else -x
    return on_size(x) / len(x)


def attempts_of(report):
    rows = next((s.rows for s in report.sections if s.title == "Capture attempts"), [])
    return [(row["attempt"], row["outcome"].split(":")[0]) for row in rows]


def test_the_report_lists_the_attempts_if_there_were_several(deploy):
    assert attempts_of(deploy(torch.relu, torch.rand(3), check=False).report) == []
    result = deploy(on_all, torch.rand(3), dynamic_axes=ROWS, check=False)
    attempts = attempts_of(result.report)
    assert attempts[0] == ("the model", "stopped")
    assert attempts[1] == ("the model, with len shadowed", "captured")
    assert attempts[-1] == ("branches on sizes", "captured")
    for x in (torch.rand(2), -torch.rand(9)):
        torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), on_all(x))


def test_one_attempt_finds_the_tests_of_many_functions(deploy):
    def positive(x):
        return x if x.sum() > 0 else -x

    def halved(x):
        while not x.max() < 1:
            x = x / 2
        return x

    def chosen(x):
        x = x[x > 0.25]
        return x * 2 if x.shape[0] > 1 else x

    def model(x):
        return chosen(halved(positive(x)))

    result = deploy(model, torch.rand(3), check=False)
    assert [outcome for _, outcome in attempts_of(result.report)] == ["stopped", "captured"]
    for x in (torch.tensor([-9.0, -5, 1]), torch.tensor([0.5, 0, 0])):
        torch.testing.assert_close(mmrewrite.load(result.work_dir)(x), model(x))


def test_without_a_program_the_end_of_the_budget_is_an_error(deploy, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1e-9")
    with pytest.raises(ExportError, match=f"(?s)not captured in 1e-09 s.*{TIMEOUT_VARIABLE}"):
        deploy(on_all, torch.rand(3))
    monkeypatch.setenv(TIMEOUT_VARIABLE, "soon")
    with pytest.raises(ConfigError, match="number of seconds"):
        deploy(on_all, torch.rand(3))


def test_with_one_it_leaves_the_assumptions_to_the_check(deploy, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "1e-9")
    with pytest.raises(MismatchError, match=r"x\.shape\[0\] > 5") as caught:
        deploy(on_size, torch.rand(3), dynamic_axes=ROWS)
    assert attempts_of(caught.value.report)[-1][1].startswith("not run")


def test_no_finalizer_runs_while_the_model_is_traced(deploy):
    while_tracing = []

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            while_tracing.append(torch.compiler.is_exporting())

    def model(x):
        for _ in range(5000):
            Garbage()
        return x + 1

    deploy(model, torch.rand(3), check=False)
    assert while_tracing and not any(while_tracing) and gc.isenabled()
