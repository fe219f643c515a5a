"""What depends on the order in which a process imports things."""

import subprocess
import sys

SCRIPT = """
import sys, torch, mmrewrite
mmrewrite.export(torch.nn.ReLU(), (torch.rand(2),), work_dir="first", check=False)
assert not {"torchvision", "timm", "transformers", "mmengine"} & set(sys.modules)
import torchvision
args = torch.rand(1, 1, 3, 3), torch.rand(1, 2, 3, 3)
mmrewrite.export(torchvision.ops.DeformConv2d(1, 1, 1), args, work_dir="second")
"""


def test_an_export_imports_no_model_library_and_sees_one_imported_later(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
