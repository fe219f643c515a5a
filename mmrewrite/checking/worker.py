"""The process that runs a file for the check. It imports the backend's runtime and little else."""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import IO, Any

from mmrewrite.errors import RewriteError, summarize


class Server:
    def __init__(self) -> None:
        self.sessions: dict[str, Any] = {}

    def warm_up(self, backend: Any) -> None:
        with contextlib.suppress(Exception):  # `open` will say what is wrong
            backend.warm_up()

    def open(self, slot: str, backend: Any, *args: Any) -> None:
        self.sessions.pop(slot, None)
        self.sessions[slot] = backend.open(*args)

    def run(self, slot: str, arrays: Any) -> tuple[list[Any], float]:
        start = time.perf_counter()
        return list(self.sessions[slot](arrays)), time.perf_counter() - start

    def answer(self, method: str, args: Any) -> tuple[Any, Exception | str | None]:
        """Return a result and an error, which is text unless it is one of ours."""
        try:
            return getattr(self, method)(*args), None
        except RewriteError as error:
            return None, error
        except Exception as error:
            return None, summarize(error, 700)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    server = Server()
    with contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            pickle.dump(server.answer(*pickle.load(requests)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
