"""Run a command that ends, with its children, when whoever holds its stdin is gone."""

from __future__ import annotations

import faulthandler
import os
import threading

from mmrewrite.cli.main import main
from mmrewrite.matrix.process import kill_tree


def _end_with_supervisor(pipe: int) -> None:
    os.read(pipe, 1)
    kill_tree(os.getpid())


if __name__ == "__main__":
    faulthandler.enable(os.dup(2))
    threading.Thread(target=_end_with_supervisor, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    raise SystemExit(main())
