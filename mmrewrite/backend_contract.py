"""The tests that every backend must pass. To run them on yours, with pytest:

```py
from mmrewrite.backend_contract import BackendContract


class TestMine(BackendContract):
    backend = "mine"
```
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from torch import nn

import mmrewrite
from mmrewrite.backends.base import get_backend
from mmrewrite.core.plugins import load_plugins
from mmrewrite.runtime.manifest import read_manifest
from mmrewrite.testing import isolated_rules

__all__ = ["BackendContract"]


class _Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 5)

    def forward(self, image: Any, unread: Any, offset: Any) -> Any:
        features = torch.tanh(self.conv(image))
        return {"scores": self.head(features.mean((2, 3))) + offset, "features": features}


def _inputs(batch: int, height: int) -> tuple[torch.Tensor, ...]:
    return torch.randn(batch, 3, height, 8), torch.randn(2), torch.randn(batch, 5)


class BackendContract:
    """The tests of one backend. Subclass it, and set `backend` to the backend's name.

    Set `cfg` if it needs a config, and `dynamic = False` if it must refuse dynamic axes.
    """

    backend: ClassVar[str]
    cfg: ClassVar[Any] = None
    dynamic: ClassVar[bool] = True

    @pytest.fixture(scope="class")
    @classmethod
    def network(cls) -> Iterator[nn.Module]:
        load_plugins()
        if reason := get_backend(cls.backend).why_unavailable():
            pytest.skip(reason)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            yield _Network().eval()

    @pytest.fixture(scope="class")
    @classmethod
    def deployed(cls, network: nn.Module, tmp_path_factory: pytest.TempPathFactory) -> Any:
        """One export serves most tests. Its path has a space, and lies in the current folder."""
        root = tmp_path_factory.mktemp("contract")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(root)
            return cls._export(network, root / "work dir", dynamic=cls.dynamic)

    @classmethod
    def _export(cls, model: nn.Module, folder: Path, dynamic: bool = False, **options: Any) -> Any:
        batch, height = mmrewrite.Axis("batch", max=4), mmrewrite.Axis("height", min=4, max=16)
        axes = [{0: batch, 2: height}, None, {0: batch}] if dynamic else None
        options = {"backend": cls.backend, "cfg": cls.cfg, "dynamic_axes": axes, **options}
        return mmrewrite.export(model, _inputs(2, 6), work_dir=folder, **options)

    @staticmethod
    def _assert_right(runner: Any, model: nn.Module, inputs: Any, error: float = 1e-4) -> None:
        with torch.no_grad():
            torch.testing.assert_close(runner(*inputs), model(*inputs), atol=error, rtol=error)

    def test_the_check_ran_the_files(self, deployed: Any) -> None:
        check = deployed.report.check
        assert {probe.status for probe in check.probes} == {"passed"}
        assert not any("were not run" in gap for gap in check.not_run)

    def test_it_writes_only_what_it_lists(self, deployed: Any) -> None:
        written = {path for path in deployed.work_dir.parent.rglob("*") if path.is_file()}
        assert written == set(deployed.files)
        assert deployed.files[0].stem == "end2end"

    def test_a_moved_deployment_gives_the_models_results(
        self, network: nn.Module, deployed: Any, tmp_path: Path
    ) -> None:
        shutil.copytree(deployed.work_dir, tmp_path / "moved")
        runner = mmrewrite.load(tmp_path / "moved", trust_code=True)
        self._assert_right(runner, network, _inputs(2, 6))

    def test_dynamic_axes_work_or_are_refused(
        self, network: nn.Module, deployed: Any, tmp_path: Path
    ) -> None:
        if not self.dynamic:
            with pytest.raises(mmrewrite.ConfigError):
                self._export(network, tmp_path, dynamic=True)
            return
        runner = mmrewrite.load(deployed.work_dir, trust_code=True)
        for sizes in ((1, 4), (4, 16), (3, 7)):
            self._assert_right(runner, network, _inputs(*sizes))
        with pytest.raises(mmrewrite.ExportError, match="batch"):
            runner(*_inputs(5, 6))

    def test_a_result_outlives_the_next_call(self, network: nn.Module, deployed: Any) -> None:
        runner, inputs = mmrewrite.load(deployed.work_dir, trust_code=True), _inputs(2, 6)
        first = runner(*inputs)
        runner(*_inputs(2, 6))
        self._assert_right(lambda *_: first, network, inputs)

    def test_threads_get_their_own_results(self, network: nn.Module, deployed: Any) -> None:
        runner = mmrewrite.load(deployed.work_dir, trust_code=True)
        heights = [4 + n % 8 if self.dynamic else 6 for n in range(200)]
        calls = [_inputs(2, height) for height in heights]
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda inputs: runner(*inputs), calls))
        with torch.no_grad():
            expected = [network(*inputs) for inputs in calls]
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)

    def test_it_takes_a_thread_count(self, network: nn.Module, deployed: Any) -> None:
        before = torch.get_num_threads()
        runner = mmrewrite.load(deployed.work_dir, threads=2, trust_code=True)
        self._assert_right(runner, network, _inputs(2, 6))
        assert torch.get_num_threads() == before

    def test_a_program_opens_only_when_trusted(self, deployed: Any) -> None:
        artifact = read_manifest(deployed.work_dir).part().artifact
        if get_backend(self.backend).runs_code(artifact):
            with pytest.raises(mmrewrite.ExportError, match="trust_code"):
                mmrewrite.load(deployed.work_dir)
        else:
            assert callable(mmrewrite.load(deployed.work_dir))

    def test_a_damaged_file_is_an_error(self, deployed: Any, tmp_path: Path) -> None:
        shutil.copytree(deployed.work_dir, tmp_path / "copy")
        for name in read_manifest(tmp_path / "copy").part().artifact.files:
            (tmp_path / "copy" / name).write_bytes(b"not a model\n" * 9)
        with pytest.raises(mmrewrite.ExportError):
            mmrewrite.load(tmp_path / "copy", trust_code=True)

    def test_an_unknown_precision_is_refused_at_once(
        self, network: nn.Module, tmp_path: Path
    ) -> None:
        with pytest.raises(mmrewrite.ConfigError, match="fp32"):
            self._export(network, tmp_path, cfg={"backend_config": {"precision": "fp3"}})
        assert not os.listdir(tmp_path)

    def test_half_precision_works_or_is_refused(self, network: nn.Module, tmp_path: Path) -> None:
        cfg = dict(self.cfg or {})
        cfg["backend_config"] = {**cfg.get("backend_config", {}), "precision": "fp16"}
        if "fp16" not in get_backend(self.backend).precisions:
            with pytest.raises(mmrewrite.ConfigError, match="fp16"):
                self._export(network, tmp_path, cfg=cfg)
            return
        self._export(network, tmp_path, cfg=cfg, check=False)
        assert json.loads((tmp_path / "manifest.json").read_text())["precision"] == "fp16"
        self._assert_right(mmrewrite.load(tmp_path, trust_code=True), network, _inputs(2, 6), 2e-2)

    def test_its_rules_reach_the_file_and_a_wrong_one_is_named(
        self, network: nn.Module, tmp_path: Path
    ) -> None:
        with isolated_rules():

            @mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.tanh", backend=self.backend)
            def tanh_as_sigmoid(rewriter: Any, x: torch.Tensor) -> torch.Tensor:
                return x.sigmoid()

            with pytest.raises(mmrewrite.MismatchError) as caught:
                self._export(network, tmp_path)
        assert caught.value.culprits == ["tanh_as_sigmoid"]
        assert not os.listdir(tmp_path)
