"""Write mmrewrite/onnx/releases.json from the kernel registries of ONNX Runtime's releases.

python tools/runtime_releases.py            the releases that the table has
python tools/runtime_releases.py 1.33.0     those, and another

Each is installed by pip into a temporary folder, and asked in a process of its own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx

from mmrewrite.onnx.releases import TABLE, installed_kernels

ROOT = Path(__file__).parents[1]


def describe_installed() -> dict[str, Any]:
    """Return the latest opset that the installed release opens, and its kernels."""
    import onnxruntime

    opset = 18
    while True:
        text = f'<ir_version: 8, opset_import: ["": {opset + 1}]> g (float x) => (float x) {{}}'
        try:
            onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
        except Exception as error:
            if "opset" not in str(error).lower():
                raise
            return {"opset": opset, "kernels": installed_kernels()}
        opset += 1


def describe(version: str) -> dict[str, Any]:
    """Install a release, and describe it."""
    with tempfile.TemporaryDirectory() as folder:
        pip = ["pip", "install", "-q", "--no-deps", "--no-compile", "--target", folder]
        subprocess.run([sys.executable, "-m", *pip, f"onnxruntime=={version}"], check=True)
        path = os.pathsep.join([folder, str(ROOT)])
        env = {**os.environ, "PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, __file__, "--installed"]
        described: dict[str, Any] = json.loads(subprocess.check_output(command, env=env))
    return described


def main(added: list[str]) -> None:
    versions = {entry["read_from"] for entry in json.loads(TABLE.read_text()).values()} | {*added}
    entries, before = [], dict[str, Any]()
    for version in sorted(versions, key=lambda text: [int(n) for n in text.split(".")]):
        release = describe(version)
        kernels = release["kernels"]
        changed = [key for key in sorted(before | kernels) if before.get(key) != kernels.get(key)]
        lines = ",\n".join(
            f'"{key}": {json.dumps(kernels.get(key), sort_keys=True)}' for key in changed
        )
        head = f'"read_from": "{version}", "opset": {release["opset"]}'
        entries.append(f'"{version.rpartition(".")[0]}": {{{head}, "kernels": {{\n{lines}\n}}}}')
        before = kernels
    TABLE.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["--installed"]:
        print(json.dumps(describe_installed()))
    else:
        main(sys.argv[1:])
