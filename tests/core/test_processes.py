import json
import subprocess
import sys
import time

import psutil
import pytest

from mmrewrite.core.processes import Process

TARGETS = """
import os, subprocess, sys, time

def sleeps_with_a_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print([os.getpid(), child.pid], flush=True)
    time.sleep(600)

def echoes(prefix, requests, replies):
    print("noise")
    replies.write(prefix.encode() + requests.read())
    replies.flush()
"""
PARENT = """
from mmrewrite.core.processes import Process
Process.calling("child_targets:sleeps_with_a_child").wait()
"""


@pytest.fixture(autouse=True)
def targets(tmp_path, monkeypatch):
    (tmp_path / "child_targets.py").write_text(TARGETS)
    monkeypatch.syspath_prepend(tmp_path)


def all_end(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(is_running, pids))


def test_leaving_the_block_ends_the_child_and_its_children():
    with Process.calling("child_targets:sleeps_with_a_child", stdout=subprocess.PIPE) as process:
        pids = json.loads(process.stdout.readline())
    assert all_end(pids)
    assert process.cause_of_exit().startswith("Killed")


def test_a_child_ends_with_a_parent_that_is_killed(tmp_path):
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        pids = json.loads(parent.stdout.readline())
        parent.kill()
    assert all_end(pids)


def test_what_a_server_prints_stays_out_of_its_replies():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with Process.calling("child_targets:echoes", "got ", serves=True, **pipes) as process:
        replies, printed = process.communicate(b"this")
    assert (replies, printed.strip()) == (b"got this", b"noise")


def test_the_result_is_the_exit_status_and_the_folders_modules_are_not_imported(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    (folder / "json.py").write_text("raise SystemExit(9)")
    with Process.calling("operator:add", 1, 2, cwd=folder) as process:
        process.wait()
    assert process.cause_of_exit() == "exit status 3"
