import os
import subprocess
import sys

import pytest

# Unless the export has the thread pool rebuilt after a fork, the child has its main thread alone.
SCRIPT = """
import os, sys, torch, mmrewrite
torch.set_num_threads(3)
mmrewrite.export(torch.nn.ReLU(), (torch.ones(2),), work_dir=sys.argv[1], check=False)
if not os.fork():
    threads = len(os.listdir("/proc/self/task"))
    torch.ones(2, requires_grad=True).sum().backward()
    os._exit(threads)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
def test_a_fork_has_its_thread_pool_before_autograd_starts_threads(tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], capture_output=True, check=True)
    assert int(done.stdout) == 3
