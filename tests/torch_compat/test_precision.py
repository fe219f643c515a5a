"""Reduced precision is switched off for the check, and is as the user set it afterwards."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
import torch
from torch import backends
import mmrewrite
from mmrewrite.torch_compat.precision import in_full_precision

def newer():
    cudnn = backends.cudnn
    switches = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul)
    return [switch.fp32_precision for switch in switches]

def older():
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            yield read()
        except RuntimeError:
            yield None

{choice}
before = newer(), list(older())
with in_full_precision():
    assert set(newer()) <= {{"none", "ieee"}}
    assert all(now is not None or was is None for now, was in zip(older(), before[1]))
assert (newer(), list(older())) == before
model, x = torch.nn.Conv2d(4, 4, 3), torch.randn(1, 4, 8, 8)
assert mmrewrite.export(model, (x,), work_dir=sys.argv[1]).report.status == "passed"
assert (newer(), list(older())) == before
"""


@pytest.mark.parametrize(
    "choice",
    [
        "",
        "backends.disable_global_flags()",
        "torch.set_float32_matmul_precision('medium')",
        "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.allow_tf32 = False",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'; backends.cuda.matmul.fp32_precision = 'tf32'",
    ],
)
@pytest.mark.every(3)
def test_each_way_to_choose_it(choice, tmp_path):
    """torch's switches can't all be put back to unset, so each case gets a process."""
    subprocess.run([sys.executable, "-c", SCRIPT.format(choice=choice), tmp_path], check=True)
