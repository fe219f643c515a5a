"""`manifest.json`: all that `load` needs to know about a work directory."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from mmrewrite import __version__
from mmrewrite.errors import ExportError, RewriteError, did_you_mean, summarize
from mmrewrite.runtime.axes import Axis, terms_of
from mmrewrite.runtime.conditions import satisfied
from mmrewrite.runtime.loader import Artifact
from mmrewrite.runtime.signature import Signature, TensorSpec, ValueRange
from mmrewrite.runtime.structure import rebuild
from mmrewrite.runtime.variants import Variant

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
RECIPE = "quantization.npz"  # how to quantize the float model again, for a later check
PREVIOUS = ".mmrewrite-previous"  # the earlier deployment, while another one moves in
LARGEST_BYTES = 64 * 2**20

_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|bfloat16|float(16|32|64|8_\w+)|complex(32|64|128)")


@dataclass(frozen=True)
class Part:
    """One named function of a deployment. Several may list the same file of weights.

    `example`, `probed_sizes` and `tolerance` let a later check repeat the export's.
    """

    name: str
    artifact: Artifact
    signature: Signature
    example: Sequence[Mapping[str, Any]] = ()  # each input's shape, and least and greatest value
    probed_sizes: Sequence[Mapping[str, int]] = ()
    tolerance: float | None = None
    is_cut: bool = False  # it is not the model, but a piece of it or a step beside it
    initial_state: str | None = None  # a file with an array for each input of the state
    variant: Variant | None = None  # its place in a pipeline
    opset: int | None = None  # of an ONNX file
    non_standard_operators: Sequence[str] = ()  # likewise

    @property
    def files(self) -> list[str]:
        """All that it needs in order to run."""
        return [*self.artifact.files, *filter(None, [self.initial_state])]


@dataclass(frozen=True)
class Manifest:
    """`files` are all that the export wrote. `check` is "passed", "not run" or "failed"."""

    backend: str
    precision: str
    parts: Sequence[Part]
    files: Sequence[str]
    check: str
    changes_results: Sequence[str] = ()  # the rules that are meant to
    sha256: Mapping[str, str] = field(default_factory=dict)  # of each file that runs
    written_by: str = field(default=f"mmrewrite {__version__}")
    runtime: str | None = None  # that of the export's check, as in "onnxruntime 1.32.0"
    runtime_version: str | None = None  # the release to whose kernels the files were kept

    def part(self, name: str | None = None) -> Part:
        """Return the part of this name, or of this file name. Without one, the model itself."""
        names = [part.name for part in self.parts]
        whole = [part for part in self.parts if not part.is_cut] or self.parts
        if name is None and len(whole) == 1:
            return whole[0]
        if name is None or (name.partition(".")[0] not in names and name not in names):
            raise ExportError(
                f"This deployment has the parts {', '.join(names)}. Name one as part=."
            )
        return self.parts[names.index(name if name in names else name.partition(".")[0])]

    def variants_of(self, name: str | None = None) -> list[Part]:
        """Return all the files of a pipeline's part, or else the one that `part` returns."""
        by_path: dict[str, list[Part]] = {}
        for part in self.parts:
            if part.variant:
                by_path.setdefault(part.variant.of, []).append(part)
        if name in by_path or (name is None and len(by_path) == 1):
            return by_path[name or next(iter(by_path))]
        if by_path and all(name != part.name for part in self.parts):
            raise ExportError(
                f"This pipeline has the parts {', '.join(by_path)}."
                f"{did_you_mean(name, by_path)} Name one as part=."
            )
        return [self.part(name)]


def deployment_in(work_dir: Path) -> Path:
    """The folder to load from: the earlier deployment, if its replacement was cut short."""
    previous = work_dir / PREVIOUS
    return previous if (previous / MANIFEST).is_file() else work_dir


def sha256_of(path: Path) -> str:
    """Return a file's digest. The blocks are large, as a thread waits for the GIL after each."""
    digest, block = hashlib.sha256(), memoryview(bytearray(2**22))
    with path.open("rb") as file:
        while size := file.readinto(block):
            digest.update(block[:size])
    return digest.hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    def stored(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {"dtype" if key == "dtype_name" else key: value for key, value in items}

    fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest, dict_factory=stored)}
    text = json.dumps(fields, indent=1, default=str)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """Read and validate a work directory's manifest. Raises `ExportError` if it can't be used."""
    path = folder / MANIFEST
    if not path.is_file():
        raise ExportError(f"{folder} has no {MANIFEST}. Give the work directory of an export.")
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise ValueError(f"it is larger than {LARGEST_BYTES // 2**20} MiB")
        fields = json.loads(path.read_bytes())
        require_format(path, fields["format_version"], FORMAT_VERSION)
        return _manifest(fields)
    except _TooNew:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        StopIteration,
        RewriteError,
    ) as error:
        raise ExportError(
            f"{path} is damaged or is not mmrewrite's ({summarize(error)}). Export again."
        ) from error


class _TooNew(ExportError):
    pass


def require_format(path: Path, version: object, known: int) -> None:
    """Raise `ExportError` for a later format than `known`, and `ValueError` for any other."""
    if type(version) is int and version > known:
        raise _TooNew(
            f"{path} has format {version}, and this mmrewrite reads formats up to {known}. "
            "Upgrade mmrewrite."
        )
    _expect(version == known, "format_version")


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"{what} has a wrong value")


def _known(kind: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    """A later release may add a field without a new format, if we do right by ignoring it."""
    return {
        item.name: fields[item.name] for item in dataclasses.fields(kind) if item.name in fields
    }


def _manifest(fields: Mapping[str, Any]) -> Manifest:
    parts = [_part(part) for part in fields["parts"]]
    _expect(bool(parts) and isinstance(fields["backend"], str), "parts or backend")
    _expect(isinstance(fields.get("sha256", {}), dict), "sha256")
    for key in ("runtime", "runtime_version"):
        _expect(isinstance(fields.get(key), str | None), key)
    return Manifest(
        **{**_known(Manifest, fields), "parts": parts, "files": _files(fields["files"])}
    )


def _part(fields: Mapping[str, Any]) -> Part:
    artifact = Artifact(**_known(Artifact, fields["artifact"]))
    _expect(bool(_files(artifact.files)) and isinstance(artifact.settings, dict), "artifact")
    _expect(isinstance(fields["name"], str), "name")
    signature = _signature(fields["signature"])
    variant = Variant.read(fields["variant"]) if fields.get("variant") else None
    read = {"artifact": artifact, "signature": signature, "variant": variant}
    part = Part(**{**_known(Part, fields), **read})
    _files(part.files)
    _expect(bool(part.initial_state) == bool(signature.state), "initial_state")
    return part


def _files(names: Any) -> list[str]:
    """These are opened, and removed by the next export, so none may lead out of the folder."""
    _expect(isinstance(names, list), "files")
    for name in names:
        path = PureWindowsPath(name)
        inside = bool(path.parts) and not path.anchor and ".." not in path.parts
        _expect(inside and name.isprintable(), f"the file name {name!r}")
    return list(names)


def _signature(fields: Mapping[str, Any]) -> Signature:
    signature = Signature(
        **{
            **_known(Signature, fields),
            "inputs": tuple(map(_spec, fields["inputs"])),
            "outputs": tuple(map(_spec, fields["outputs"])),
            "axes": {name: Axis(**axis) for name, axis in fields["axes"].items()},
            "positional": tuple(map(str, fields["positional"])),
            "ignored": tuple(map(str, fields.get("ignored", ()))),
            "conditions": tuple(fields.get("conditions", ())),
            "value_ranges": {
                name: _value_range(*pair) for name, pair in fields.get("value_ranges", {}).items()
            },
            "state": tuple(map(str, fields.get("state", ()))),
        }
    )
    sizes = [size for spec in signature.inputs for size in spec.shape]
    named = [str(size) for size in sizes if type(size) is not int and size not in signature.axes]
    _expect(all({*terms_of(size)} <= signature.axes.keys() for size in named), "an input's shape")
    fewest = min(len(signature.inputs), len(signature.outputs))
    _expect(len(signature.state) <= fewest, "state")
    _expect(signature.cache in range(fewest + 1), "cache")
    for condition in signature.conditions:
        satisfied(condition, dict.fromkeys(signature.axes, 1))
    for layout in (*signature.arguments.values(), *signature.defaults.values()):
        rebuild(layout, signature.given_inputs)
    rebuild(signature.result, signature.given_outputs)
    inputs, outputs = (
        {spec.name for spec in specs} for specs in (signature.given_inputs, signature.given_outputs)
    )
    _expect(
        signature.updates.keys() <= inputs and {*signature.updates.values()} <= outputs, "updates"
    )
    return signature


def _value_range(low: float | None, high: float | None) -> ValueRange:
    _expect(all(end is None or math.isfinite(end) for end in (low, high)), "value_ranges")
    return low, high


def _spec(fields: Mapping[str, Any]) -> TensorSpec:
    _expect(bool(_DTYPE.fullmatch(fields["dtype"])), "a dtype")
    _expect(isinstance(fields["name"], str), "a name")
    return TensorSpec(fields["name"], fields["dtype"], tuple(fields["shape"]))
