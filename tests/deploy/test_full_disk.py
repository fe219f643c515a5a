"""A full disk is reported as that, and costs no deployment."""

import contextlib
import errno
import os
import shutil
import sys
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import mmrewrite
from mmrewrite.backends.converters import run_converter
from mmrewrite.backends.onnxruntime.backend import OnnxRuntime
from mmrewrite.cli.main import main
from mmrewrite.core.disk_space import lack_of_space

pytestmark = pytest.mark.usefixtures("no_rules")
X, LARGE = torch.ones(1, 2048), torch.ones(2**21)
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def small_files():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: torch.save(LARGE, path),
        lambda path: np.save(path, LARGE.numpy()),
        lambda path: save_file({"x": LARGE}, path),
        lambda path: run_converter(
            "Tool", [sys.executable, "-c", "open('x', 'w').write('x' * 2**23)"], path.parent
        ),
    ],
)
def test_each_librarys_own_error_is_recognised(tmp_path, write):
    with pytest.raises(Exception) as caught, small_files():
        write(tmp_path / "file")
    assert lack_of_space(caught.value)
    assert not lack_of_space(RuntimeError("shapes differ"))


def wrapped(*_):
    try:
        raise OSError(errno.EDQUOT, "in another language")
    except OSError:
        raise RuntimeError("serialization failed") from None


def test_the_model_is_not_blamed_and_the_earlier_deployment_stays(tmp_path):
    mmrewrite.export(nn.ReLU(), (X,), work_dir=tmp_path, check=False)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for fault, message in [
        (small_files(), "A file is larger"),
        (mock.patch.object(OnnxRuntime, "build", wrapped), "The disk quota"),
        (mock.patch.object(tempfile, "mkdtemp", side_effect=FULL), "The disk is full"),
        (mock.patch.object(os, "fsync", side_effect=[None, FULL]), "The disk is full"),
    ]:
        with pytest.raises(mmrewrite.ExportError, match=f"^{message}.*is as it was.$"), fault:
            mmrewrite.export(nn.Linear(2048, 1024), (X,), work_dir=tmp_path, check=False)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_failure_that_gives_no_reason_names_a_disk_that_is_full(tmp_path):
    usage = shutil.disk_usage(tmp_path)._replace(free=0)
    with (
        mock.patch.object(OnnxRuntime, "build", side_effect=ValueError("truncated")),
        mock.patch.object(shutil, "disk_usage", return_value=usage),
        pytest.raises(mmrewrite.ExportError, match=r"^The disk that holds .* is full.*\n.*trunc"),
    ):
        mmrewrite.export(nn.ReLU(), (X,), work_dir=tmp_path, check=False)


def test_a_download_that_fills_the_disk_is_not_blamed_on_the_network(tmp_path, capfd):
    model = "--model=torchvision:squeezenet1_1.DEFAULT"
    with mock.patch("torchvision.models._api.load_state_dict_from_url", side_effect=FULL):
        assert main(["deploy", "onnxruntime", model, f"--work-dir={tmp_path}"]) == 1
    assert "error: The disk is full. Free some space" in capfd.readouterr().err
