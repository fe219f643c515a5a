import pytest
import torch

import mmrewrite

pytest.importorskip("torchvision")


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture
def assert_exports(tmp_path):
    """Export at the first inputs, compare with eager PyTorch on all, and give the rules' report."""

    def run(model, inputs, axes, *rules, atol=1e-4, **options):
        model = (model if isinstance(model, torch.nn.Module) else Call(model)).eval()
        options = {"check": False, **options}
        result = mmrewrite.export(model, inputs[0], work_dir=tmp_path, dynamic_axes=axes, **options)
        runner = mmrewrite.load(tmp_path)
        for index, args in enumerate(inputs):
            with torch.no_grad():
                expected = model(*args)
            torch.testing.assert_close(
                runner(*args),
                expected,
                rtol=1e-4,
                atol=atol,
                equal_nan=True,
                msg=lambda text, index=index: f"input {index}: {text}",
            )
        for name in rules:
            assert result.report.rules[name].status == "fired", name
        return result.report.rules

    torch.manual_seed(0)
    return run
