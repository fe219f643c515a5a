"""Converted control flow as torch.cond and torch.while_loop."""

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.capture.inputs import Inputs
from mmrewrite.config import parse_config
from mmrewrite.deploy.records import Request
from mmrewrite.deploy.stages.capture import capture
from mmrewrite.deploy.stages.prepare import prepare_function


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 4)


class Branches(Layer):
    def forward(self, x):
        turned = x.t()
        if x.mean() > 0:
            x = self.linear(x)
            if x[0, 0] > 0:
                return x + turned.t()
        return -x


class Halving(Layer):
    def forward(self, x):
        while x.abs().max() > 1:
            x = self.linear(x).tanh() / 10 + x / 2
        return x


class Collecting(Layer):
    def forward(self, x):
        steps = []
        for _ in range((x > 0).sum().clamp(1, 9)):
            x = self.linear(x) - 1 if x.sum() > 0 else x + 1
            steps.append(x)
        return torch.stack(steps)


class Growing(Layer):
    def forward(self, x):
        while x.abs().sum() < 30:
            x = torch.cat([x, x + 1])
        return x


def samples():
    generator = torch.Generator().manual_seed(1)
    return [
        scale * torch.randn(3, 4, generator=generator) + shift
        for scale in (0, 1, 9)
        for shift in (-2, 0, 2)
    ]


def program_of(model, backend):
    request = Request(model.eval(), Inputs((samples()[-1],), {}), parse_config(None, backend))
    return capture(prepare_function(request)).capture.captured.program


@pytest.mark.parametrize(
    ("kind", "operator"), [(Branches, "cond"), (Halving, "while_loop"), (Collecting, "while_loop")]
)
def test_the_program_follows_the_data(kind, operator):
    program = program_of(model := kind(), "aotinductor")
    assert getattr(torch.ops.higher_order, operator) in [x.target for x in program.graph.nodes]
    for x in samples():
        torch.testing.assert_close(program.module()(x), (model(x),))


@pytest.mark.parametrize(
    ("kind", "backend", "said"),
    [(Growing, "aotinductor", "changes size"), (Halving, "executorch", "no operator for that")],
)
def test_a_loop_beyond_the_backend_is_refused_with_its_line(kind, backend, said):
    pytest.importorskip(backend if backend == "executorch" else "torch")
    with pytest.raises(mmrewrite.ExportError, match=rf"{said}.*\n.*while x.abs"):
        program_of(kind(), backend)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "backend"),
    [(Branches, "executorch"), *((x, "aotinductor") for x in (Branches, Halving, Collecting))],
)
def test_the_file_follows_the_data(deploy, tmp_path, kind, backend):
    pytest.importorskip(backend if backend == "executorch" else "torch")
    model = kind()
    assert deploy(model, samples()[-1], backend=backend).report.status == "passed"
    run = mmrewrite.load(tmp_path / "out", trust_code=True)
    for x in samples():
        torch.testing.assert_close(run(x), model(x))
