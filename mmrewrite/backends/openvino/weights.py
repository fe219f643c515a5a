"""Merge the weights of several OpenVINO models into one file, which has each of them once."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from xml.etree import ElementTree

_ALIGNMENT = 64  # a runtime that maps the file reads the weights where they lie


def merge_weights(models: Iterable[Sequence[str]], folder: Path, name: str) -> None:
    """Point the constants of each (.xml, .bin) pair into the file `name`, and remove the .bin."""
    offsets: dict[bytes, int] = {}
    with (merged := folder / f".{name}").open("wb") as target:
        for graph, weights in models:
            tree = ElementTree.parse(folder / graph)
            with (folder / weights).open("rb") as source:
                for constant in tree.iterfind(".//layer[@type='Const']/data"):
                    source.seek(int(constant.attrib["offset"]))
                    content = source.read(int(constant.attrib["size"]))
                    if (digest := hashlib.sha256(content).digest()) not in offsets:
                        target.write(bytes(-target.tell() % _ALIGNMENT))
                        offsets[digest] = target.tell()
                        target.write(content)
                    constant.set("offset", str(offsets[digest]))
            tree.write(folder / graph, "utf-8", xml_declaration=True)
            (folder / weights).unlink()
    merged.rename(folder / name)
