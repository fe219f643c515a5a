"""Run work in a child process, so that a crash or a hang there can't take this process along."""

from __future__ import annotations

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import threading
from typing import Any, Self

_BOOTSTRAP = """
import json, sys
path, *call = json.loads(sys.stdin.buffer.readline())
sys.path[:] = path or sys.path
from mmrewrite.core.processes import _run_call
sys.exit(_run_call(*call))
"""


class Process(subprocess.Popen[bytes]):
    """A `Popen` that is killed, with its own children, when its `with` block is left."""

    @classmethod
    def calling(
        cls, target: str, *args: object, serves: bool = False, our_path: bool = True, **popen: Any
    ) -> Self:
        """Start a new interpreter on `target(*args)`, whose result is the exit status.

        `target` is written "module:function", and `args` are JSON. The child ends when this
        process does. With `our_path`, it imports from this process's `sys.path`.

        A target that `serves` gets two more arguments: the other ends of `stdin` and `stdout`.
        It must return when the first one closes. Whatever it prints goes to stderr.
        """
        path = [os.path.abspath(entry) for entry in sys.path] if our_path else None
        call = json.dumps([path, target, args, serves])
        process = cls([sys.executable, "-P", "-c", _BOOTSTRAP], stdin=subprocess.PIPE, **popen)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # its exit status will say why
            process.stdin.write(f"{call}\n".encode())
            process.stdin.flush()
        return process

    def kill(self) -> None:
        """Kill the process and all that it started."""
        if self.poll() is None:
            _kill_tree(self.pid)

    def cause_of_exit(self) -> str:
        """Name the signal that ended the process, or else its exit status."""
        status = self.returncode or 0
        return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"

    def __exit__(self, *exception: object) -> None:
        self.kill()
        with contextlib.suppress(OSError):  # input that it never read
            super().__exit__(None, None, None)


def _run_call(target: str, args: list[object], serves: bool) -> object:
    if serves:
        args += [sys.stdin.buffer, os.fdopen(os.dup(1), "wb")]
        os.dup2(2, 1)
    else:
        threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return pkgutil.resolve_name(target)(*args)


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)  # returns when the other end closes, however the parent died
    _kill_tree(os.getpid())


def _kill_tree(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
