"""The process in which litert-torch runs.

Its native passes can abort, and importing it loads JAX and changes torch's logging. The import
takes seconds, so the process waits a while for further conversions, such as those of the check.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
import pickle
import pkgutil
import subprocess
import tempfile
import threading
from typing import IO, Any

from mmrewrite.backends.converters import crashed
from mmrewrite.core.processes import Process

_IDLE_SECONDS = 60
_GC_THRESHOLD = 100_000  # new objects; tracing makes millions, and keeps most of them
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "LITERT_TORCH_SHOW_PROGRESS": "n"}


def call_apart(function: str, *args: object) -> Any:
    """Return `function(*args)`, as run in the process. It is written "module:function"."""
    return _worker_of(os.getpid()).call(function, args)


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._started: tuple[Any, IO[bytes]] | None = None  # the process, and what it printed
        self._resources = contextlib.ExitStack()
        self._idle = threading.Timer(_IDLE_SECONDS, self.stop)

    def call(self, function: str, args: tuple[object, ...]) -> Any:
        with self._lock:
            self._idle.cancel()
            if self._started and self._started[0].poll() is not None:
                self.stop()
            process, log = self._started = self._started or self._start()
            try:
                result = _exchange(process, log, (function, args))
            except BaseException:  # it may still be working, and would answer the next call
                self.stop()
                raise
            self._idle = threading.Timer(_IDLE_SECONDS, self.stop)
            self._idle.daemon = True
            self._idle.start()
            return result

    def stop(self) -> None:
        with self._lock:
            self._started = None
            self._resources.close()

    def _start(self) -> tuple[Process, IO[bytes]]:
        log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        env = {**os.environ, **_ENVIRONMENT}
        serve = f"{__name__}:_serve"
        process = Process.calling(serve, serves=True, stdout=subprocess.PIPE, stderr=log, env=env)
        return self._resources.enter_context(process), log


@functools.cache
def _worker_of(pid: int) -> _Worker:
    """A fork must not talk to its parent's process, nor end it."""
    worker = _Worker()

    @atexit.register
    def stop() -> None:
        if os.getpid() == pid:
            worker.stop()

    return worker


def _exchange(process: Any, log: IO[bytes], request: object) -> Any:
    start = log.seek(0, os.SEEK_END)
    try:
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        process.wait()
        log.seek(start)
        raise crashed("litert-torch", process, log.read().decode(errors="replace")) from None


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    while True:
        try:
            function, args = pickle.load(requests)
        except EOFError:
            return
        pickle.dump(_imported(function)(*args), replies)
        replies.flush()


@functools.cache
def _imported(function: str) -> Any:
    """What the imports make stays for good, and looking for garbage in it takes seconds."""
    gc.disable()
    found = pkgutil.resolve_name(function)
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    gc.enable()
    return found
