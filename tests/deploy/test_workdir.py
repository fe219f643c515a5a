"""Wherever an export stops, the work directory holds one whole deployment."""

import json
import os
import shutil

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.backends import onnx_files
from mmrewrite.deploy import workdir

pytestmark = pytest.mark.usefixtures("no_rules")
X = torch.ones(1, 32)


def constant_model(value):
    model = nn.Linear(32, 32, bias=False)
    nn.init.constant_(model.weight, value / 32)
    return model


def value_in(folder):
    return round(float(mmrewrite.load(folder)(X)[0, 0]))


def test_a_kill_or_an_interrupt_at_any_step_leaves_a_whole_deployment(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_files, "INLINE_BYTES", 0)
    old, new = tmp_path / "old", tmp_path / "new"
    mmrewrite.export(constant_model(1), (X,), work_dir=old, check=False)
    files = mmrewrite.export(constant_model(2), (X,), work_dir=new, check=False).files
    files, replace = [path.name for path in files], os.replace
    assert "end2end.onnx.data" in files

    def publish_into(folder):
        with workdir.staging_for(folder) as staging:
            shutil.copytree(new, staging, dirs_exist_ok=True)
            workdir.publish(staging, files, folder)

    for step in range(len(files) + 2):
        live, killed = shutil.copytree(old, tmp_path / f"live{step}"), tmp_path / f"killed{step}"
        (live / "notes.txt").write_text("mine")
        steps = iter(range(-step, 99))

        def interrupted(source, target, steps=steps, live=live, killed=killed):
            if next(steps) == 0:
                shutil.copytree(live, killed)  # all that a kill at this moment would leave
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupted)
            publish_into(live)
        assert value_in(live) == value_in(killed) == 1
        assert sorted(os.listdir(live)) == sorted([*files, "notes.txt"])
        publish_into(killed)
        assert value_in(killed) == 2 and sorted(os.listdir(killed)) == sorted(os.listdir(live))


def test_files_of_the_earlier_deployment_go_and_others_stay(tmp_path):
    cfg = {"onnx_config": {"save_file": "first.onnx"}}
    mmrewrite.export(constant_model(1), (X,), work_dir=tmp_path, cfg=cfg, check=False)
    (tmp_path / "mine.onnx").write_text("mine")
    mmrewrite.export(constant_model(2), (X,), work_dir=tmp_path, check=False)
    assert sorted(path.name for path in tmp_path.glob("*.onnx")) == ["end2end.onnx", "mine.onnx"]


def test_someone_elses_manifest_is_not_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(mmrewrite.ConfigError, match="not mmrewrite's"):
        mmrewrite.export(constant_model(1), (X,), work_dir=tmp_path)
    assert os.listdir(tmp_path) == ["manifest.json"]


def test_damaged_deployments_are_explained(tmp_path):
    mmrewrite.export(constant_model(1), (X,), work_dir=tmp_path, check=False)
    path = tmp_path / "manifest.json"
    text = path.read_text()
    for damaged, message in [
        (text[:100], "damaged"),
        (json.dumps({**json.loads(text), "format_version": 99}), "Upgrade mmrewrite"),
        (text.replace('"end2end.onnx"', '"../end2end.onnx"'), "damaged"),
        (text.replace('"end2end.onnx"', '"other.onnx"'), "other.onnx is missing"),
        (text.replace('"end2end.onnx"', '"report.json"'), "can't open"),
    ]:
        path.write_text(damaged)
        with pytest.raises(mmrewrite.ExportError, match=message):
            mmrewrite.load(tmp_path)
