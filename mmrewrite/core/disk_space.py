"""Recognise a full disk, in whatever error a library makes of it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from mmrewrite.errors import ExportError

_CAUSES = {
    errno.ENOSPC: "The disk is full",
    errno.EDQUOT: "The disk quota is used up",
    errno.EFBIG: "A file is larger than this disk or process allows",
}
# Writers that drop the error number: NumPy's `tofile`, torch's zip writer, and C++ streams.
_FAILED_WRITE = re.compile(
    r"\d+ requested and \d+ written|PytorchStreamWriter failed writing|unexpected pos \d+ vs \d+"
    r"|basic_ios::clear|File size limit exceeded"
)
_LEAST_FREE_BYTES = 2**20


class DiskFullError(ExportError):
    """A file could not be written for lack of space. The model is not at fault."""


def lack_of_space(error: BaseException | None) -> str | None:
    """Say why a write failed, if `error` or one behind it is for lack of space."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    text = " ".join(map(str, chain))
    numbers = [each.errno for each in chain if isinstance(each, OSError)]
    for number, cause in _CAUSES.items():
        if number in numbers or os.strerror(number) in text:
            return cause
    return "A write was cut short, as on a full disk" if _FAILED_WRITE.search(text) else None


@contextlib.contextmanager
def explaining_full_disk(advice: str = "Free some space, and try again.") -> Iterator[None]:
    """Raise a failure for lack of space as `DiskFullError`, whatever it was blamed on."""
    try:
        yield
    except DiskFullError:
        raise
    except Exception as error:
        if cause := lack_of_space(error):
            raise DiskFullError(f"{cause}. {advice}") from error
        raise


def is_full(folder: Path) -> bool:
    """For converters that leave a file cut short and say nothing."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return False
    return usage.free < _LEAST_FREE_BYTES < usage.total  # some network drives report no size
