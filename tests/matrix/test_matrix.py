import json
import subprocess
import sys
import threading
import time
from dataclasses import replace
from xml.etree import ElementTree

import psutil
import pytest

from mmrewrite import ConfigError
from mmrewrite.cli.main import main
from mmrewrite.matrix import process, running
from mmrewrite.matrix.cells import read_matrix
from mmrewrite.matrix.process import result_of

MODELS = """
import os, signal, subprocess, sys, time
from torch import nn

def fine():
    return nn.Linear(2, 2)

def crashes():
    os.kill(os.getpid(), signal.SIGSEGV)

def hangs_once():
    if not os.path.exists("pids"):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open("pids.part", "w") as file:
            file.write(f"{os.getppid()} {os.getpid()} {child.pid}")
        os.rename("pids.part", "pids")
        time.sleep(600)
    return fine()
"""
ODD_NAME = "<b>|\ufffe &"


def write(folder, models, **rest):
    (folder / "nets.py").write_text(MODELS)
    models = [{"model": f"nets.py:{name}", "name": name, "inputs": "1x2"} for name in models]
    matrix = {"models": models, "backends": "onnxruntime", **rest}
    (folder / "m.json").write_text(json.dumps(matrix))
    return folder / "m.json"


def run(capsys, file, *options, out="out"):
    status = main(["matrix", str(file), "--work-dir", str(file.parent / out), "--json", *options])
    answer = json.loads(capsys.readouterr().out)
    return status, {cell["model"]: cell["status"] for cell in answer["cells"]}


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def outcomes(monkeypatch):
    """Stands in for the processes: a cell takes its model's entry, which it uses up."""
    planned = {}

    def run_cell(cell, *_):
        cell.work_dir.mkdir(parents=True, exist_ok=True)
        status = planned.pop(cell.model)
        if status == "interrupt":
            raise KeyboardInterrupt
        return result_of(cell, status=status, message=f"about {cell.model}")

    monkeypatch.setattr(running, "run_cell", run_cell)
    return planned


def test_a_crash_costs_one_cell(tmp_path, capsys):
    file = write(tmp_path, ["crashes", "fine"])
    assert run(capsys, file) == (1, {"crashes": "crashed", "fine": "passed"})
    assert (tmp_path / "out/fine/onnxruntime-fp32/end2end.onnx").exists()
    assert "in crashes" in (tmp_path / "out/crashes/onnxruntime-fp32/log.txt").read_text()


def test_a_cell_is_stopped_at_its_time_limit(tmp_path):
    (cell,) = read_matrix(write(tmp_path, ["hangs_once"]), tmp_path / "out")
    assert process.run_cell(replace(cell, timeout=0.2)).status == "timeout"


def test_a_run_resumes_and_repeats_only_what_changed(tmp_path, capsys, outcomes):
    file = write(tmp_path, ["a", "b"])
    outcomes.update(a="passed", b="interrupt")
    assert main(["matrix", str(file), "--work-dir", str(tmp_path / "out")]) == 130
    outcomes.update(b="refused")
    assert run(capsys, file) == run(capsys, file) == (1, {"a": "passed", "b": "refused"})
    outcomes.update(b="passed")
    assert run(capsys, file, "--rerun", "failed") == (0, {"a": "passed", "b": "passed"})
    (tmp_path / "nets.py").write_text("# edited")
    outcomes.update(a="crashed", b="timeout")
    assert run(capsys, file) == (1, {"a": "crashed", "b": "timeout"})


@pytest.mark.parametrize(("now", "status"), [("passed", 0), ("unchecked", 1), ("refused", 1)])
def test_only_a_regression_fails_against_a_baseline(tmp_path, capsys, outcomes, now, status):
    file = write(tmp_path, ["a", "known"])
    outcomes.update(a="passed", known="refused")
    run(capsys, file, out="before")
    outcomes.update(a=now, known="refused")
    assert run(capsys, file, "--baseline", str(tmp_path / "before"))[0] == status


def test_names_stay_text_in_every_report(tmp_path, capsys, outcomes):
    outcomes.update({ODD_NAME: "refused", "other": "passed"})
    run(capsys, write(tmp_path, [ODD_NAME, "other"]))
    suite = ElementTree.parse(tmp_path / "out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite.find("testcase").get("classname") == "<b>|? &"
    assert "<b>" not in (tmp_path / "out/matrix.html").read_text()
    assert r"| \<b\>\|? \& | refused |" in (tmp_path / "out/matrix.md").read_text()


def test_cells_are_the_product_less_what_is_excluded(tmp_path):
    exclude = [{"model": "a", "precision": "bf16"}]
    file = write(tmp_path, ["a", "b"], precisions=["FP32", "bf16"], exclude=exclude)
    cells = [(cell.model, cell.precision, bool(cell.skip)) for cell in read_matrix(file, tmp_path)]
    assert cells == [("a", "fp32", False), ("b", "fp32", False), ("b", "bf16", True)]


@pytest.mark.parametrize(
    ("models", "rest", "message"),
    [
        ([], {}, "at least one"),
        (["a", "A"], {}, "share the folder"),
        (["a"], {"precision": "fp16"}, "Did you mean 'precisions'"),
        (["a"], {"precisions": "fp23"}, "no precision"),
        (["a"], {"backends": ["onnxruntim"]}, "Did you mean 'onnxruntime'"),
        (["a"], {"exclude": [{"model": "b"}]}, "matches no cell"),
        (["a"], {"timeout": -1}, "at least 1"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, models, rest, message):
    with pytest.raises(ConfigError, match=message):
        read_matrix(write(tmp_path, models, **rest), tmp_path)


@pytest.mark.slow
def test_a_cell_survives_the_death_of_its_dask_worker(tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    pids = []

    def kill_the_busy_worker():
        wait_for((tmp_path / "pids").exists)
        pids.extend(map(int, (tmp_path / "pids").read_text().split()))
        next(worker for worker in workers if worker.pid == pids[0]).kill()

    options = {"n_workers": 0, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster:
        address = cluster.scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--nthreads=1"]
        command += ["--no-nanny", "--no-dashboard", f"--local-directory={tmp_path}"]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            threading.Thread(target=kill_the_busy_worker, daemon=True).start()
            outcome = run(capsys, write(tmp_path, ["hangs_once"]), "--scheduler", address)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert outcome == (0, {"hangs_once": "passed"})
    assert [is_gone(pid) for pid in pids] == [True, True, True]
