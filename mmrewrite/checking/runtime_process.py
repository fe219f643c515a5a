"""Run files in another process, so that a runtime that crashes or hangs can't take us along."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite.backends.base import Artifact, Backend
from mmrewrite.capture.signature import to_array
from mmrewrite.checking.worker import Server
from mmrewrite.core.processes import Process
from mmrewrite.core.time_limits import seconds_in
from mmrewrite.errors import ExportError

TIMEOUT_VARIABLE = "MMREWRITE_CHECK_TIMEOUT"
LOAD_SECONDS, RUN_SECONDS = 600.0, 60.0
SLOWER = 200  # a run may also take this many times as long as PyTorch's
_PIPE_BYTES = 2**20  # with the usual 64 KiB, passing tensors takes longer than running them
MAIN = "the model"


class RuntimeFailed(ExportError):
    """The runtime raised, crashed or hung. After the last two, `fatal` is set."""

    fatal = False


class Runtime:
    """A backend's runtime. It starts at once, so that it is ready by the time that a file is."""

    def __init__(self, backend: Backend, start: bool = True):
        self.backend, self._eager = backend, start
        self._process: Process | None = None
        self._local = None if _is_importable(type(backend)) else Server()
        self._timeout = seconds_in(TIMEOUT_VARIABLE)
        self._files: dict[str, tuple[Path, Artifact]] = {}
        self._loaded: set[str] = set()
        self._scratch: Path | None = None

    def __enter__(self) -> Runtime:
        self._log = tempfile.TemporaryFile()
        if self._local is None and self._eager:
            self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._log.close()

    def open(self, folder: Path, artifact: Artifact, slot: str = MAIN) -> None:
        """Load files, in the place of those that `slot` had."""
        self._files[slot] = folder, artifact
        self._loaded.discard(slot)
        if self._scratch:
            scratch = Path(tempfile.mkdtemp(dir=self._scratch))
            folder, artifact = self.backend.with_exact_activations(folder, artifact, scratch)
        request = slot, self.backend, folder.absolute(), artifact, torch.get_num_threads()
        self._ask("open", request, self._timeout or LOAD_SECONDS)
        self._loaded.add(slot)

    @contextlib.contextmanager
    def exact_activations(self) -> Iterator[None]:
        """Within the block, files are opened so that their kernels don't round activations."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            self._scratch = Path(scratch)
            try:
                yield
            finally:
                self._scratch = None

    def run(
        self, tensors: Sequence[torch.Tensor], eager_seconds: float = 0.0, slot: str = MAIN
    ) -> tuple[list[torch.Tensor], float]:
        """Return the file's outputs, and the seconds that the runtime took."""
        if slot not in self._loaded:  # the process has crashed since
            self.open(*self._files[slot], slot)
        limit = self._timeout or max(RUN_SECONDS, SLOWER * eager_seconds)
        outputs, seconds = self._ask("run", (slot, [to_array(t) for t in tensors]), limit)
        # What came through the pipe is ours. A session in this process may reuse its buffers.
        arrays = (
            np.array(x) if self._local else np.require(x, requirements=["E", "W", "A"])
            for x in outputs
        )
        return [torch.from_numpy(array) for array in arrays], seconds

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            self._loaded.clear()
            process.__exit__()

    def _start(self) -> Process:
        serve = "mmrewrite.checking.worker:serve"
        env = {**os.environ, "OMP_WAIT_POLICY": "PASSIVE"}  # leave the cores to PyTorch's turn
        self._process = Process.calling(
            serve, serves=True, stdout=subprocess.PIPE, stderr=self._log, env=env
        )
        self._unread = 0
        with contextlib.suppress(ImportError, AttributeError, OSError):  # Linux, within its quota
            import fcntl

            for end in filter(None, (self._process.stdin, self._process.stdout)):
                fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._send(self._process, "warm_up", (self.backend,))
        return self._process

    def _send(self, process: Any, method: str, args: Any) -> None:
        pickle.dump((method, args), process.stdin, pickle.HIGHEST_PROTOCOL)
        process.stdin.flush()
        self._unread += 1

    def _ask(self, method: str, args: Any, limit: float) -> Any:
        result, error = (
            self._local.answer(method, args) if self._local else self._exchange(method, args, limit)
        )
        if error is not None:
            raise RuntimeFailed(error) if isinstance(error, str) else error
        return result

    def _exchange(self, method: str, args: Any, limit: float) -> Any:
        process: Any = self._process or self._start()
        expired = threading.Event()

        def give_up() -> None:
            expired.set()
            process.kill()

        timer = threading.Timer(limit, give_up)
        timer.daemon = True
        timer.start()
        try:
            self._send(process, method, args)
            while self._unread:
                reply = pickle.load(process.stdout)
                self._unread -= 1
            return reply
        except (EOFError, OSError, pickle.UnpicklingError):
            failure = RuntimeFailed(_hung(limit) if expired.is_set() else self._crash(process))
            failure.fatal = True
            self.stop()
            raise failure from None
        finally:
            timer.cancel()

    def _crash(self, process: Any) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        self._log.seek(0)
        last = self._log.read()[-400:].decode(errors="replace").strip().splitlines()[-1:]
        return f"it crashed ({': '.join([process.cause_of_exit(), *last])})"


def _hung(limit: float) -> str:
    return f"it gave no answer in {limit:.0f} s; if it is only slow, raise {TIMEOUT_VARIABLE}"


def _is_importable(kind: type) -> bool:
    """A backend defined in a script or a function can only run in this process."""
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "__main__" or getattr(module, kind.__qualname__, None) is not kind:
        return False
    top = kind.__module__.partition(".")[0]
    return any(
        finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )
