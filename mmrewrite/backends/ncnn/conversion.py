"""Run pnnx on a traced model, and refuse the files if it left anything out of them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmrewrite.backends.converters import refusal, run_converter
from mmrewrite.backends.ncnn.layers import name_of
from mmrewrite.backends.ncnn.simplification import Simplified, following_data
from mmrewrite.capture.captured import Captured
from mmrewrite.capture.locations import Line, line_of_meta
from mmrewrite.capture.sizes.resizing import resized
from mmrewrite.capture.torchscript.tracing import lines_of_operator
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError, ExportError
from mmrewrite.rewriters.interception import suspended
from mmrewrite.torch_compat.fx_nodes import nodes_of

Tensors = Sequence[torch.Tensor]

_COMPLAINT = re.compile(r"^.*(?:not supported|unsupported|exceeds ncnn).*$", re.MULTILINE)
_INPUT = re.compile(r'ex\.input\("(in\d+)", .*batch_index=(\d+)')
_OUTPUT = re.compile(r"\b(out\d+)\.numpy\(.*batch_index=(\d+)")


def convert(captured: Captured, folder: Path, files: Sequence[str], half: bool) -> dict[str, Any]:
    """Write the layers and the weights as `files`, and return how to feed and read them."""
    for spec in captured.signature.inputs:
        if len(spec.shape) + spec.dtype.is_complex > 5:
            raise ConfigError(f"ncnn takes four axes and a batch, and {spec.name} has more.")
    module = _traced(captured)
    examples = [captured.example, *_second_example(captured, module)]
    report_progress("Converting with pnnx")
    log = _run_pnnx(module, examples, folder, half)
    if lacking := list(_lacking(folder / "model.ncnn.param", log, module, captured)):
        raise refusal("pnnx left these, for which ncnn has no layer:", lacking, "ncnn")
    for written, name in zip(("model.ncnn.param", "model.ncnn.bin"), files, strict=True):
        (folder / written).replace(folder / name)
    return _layout((folder / "model_ncnn.py").read_text(), [_run(module, e) for e in examples])


def _traced(captured: Captured) -> Any:
    if captured.signature.axes:
        return captured.module
    program = captured.program
    if node := following_data(program):
        found = [(str(node.target), line_of_meta(node.meta))]
        raise refusal("ncnn has no sizes or branches that follow the data:", found, "ncnn")
    with suspended(), torch.no_grad():
        example = tuple(tensor.clone() for tensor in captured.example)
        return torch.jit.trace(Simplified(program), example, check_trace=False)


def _run(module: Any, tensors: Tensors) -> Tensors:
    with torch.no_grad(), torch.jit.optimized_execution(False):
        return module(*(tensor.clone() for tensor in tensors))  # type: ignore[no-any-return]


def _second_example(captured: Captured, module: Any) -> list[Tensors]:
    """pnnx learns which sizes vary from two examples that differ in all of them."""
    signature = captured.signature
    start = signature.sizes_of(captured.example)
    if not start:
        return []
    for factor in (2, 3, 1.5, 0.5):
        sizes = {name: signature.axes[name].nearest(int(n * factor)) for name, n in start.items()}
        for name in (name for name in start if sizes[name] == start[name]):
            sizes[name] = signature.axes[name].nearest(start[name] // 2)
        tensors = resized(signature, captured.example, sizes)
        with contextlib.suppress(RuntimeError):
            _run(module, tensors)
            return [tensors]
    raise ExportError(
        f"pnnx needs a second example with other sizes for {', '.join(start)}, and the model "
        "ran at none that was tried. Leave those axes fixed, or declare their multiple_of."
    )


def _run_pnnx(module: Any, examples: Sequence[Tensors], folder: Path, half: bool) -> str:
    import pnnx

    (folder / "model.pt").write_bytes(module.save_to_buffer())  # `save` aborts on a full disk
    command = [pnnx.EXEC_PATH, "model.pt", f"fp16={int(half)}"]
    for key, tensors in zip(("input", "input2"), examples, strict=False):
        names = [f"{key}_{index}.npy" for index in range(len(tensors))]
        for name, tensor in zip(names, tensors, strict=True):
            np.save(folder / name, tensor.numpy(force=True))
        command.append(f"{key}={','.join(names)}")
    return run_converter("pnnx", command, folder)


def _lacking(
    layers: Path, log: str, module: Any, captured: Captured
) -> Iterator[tuple[str, Line | None]]:
    """Where it has no layer, pnnx writes torch's operator, or complains and writes a wrong one."""
    import ncnn

    kinds = dict.fromkeys(line.split()[0] for line in layers.read_text().splitlines()[2:])
    for kind in (kind for kind in kinds if ncnn.layer_to_index(kind) < 0):
        name = re.split(r"\.|::", kind)[-1]
        if captured.signature.axes:
            lines = lines_of_operator(module, name)
        else:
            nodes = nodes_of(captured.program.graph_module)
            lines = [line_of_meta(node.meta) for node in nodes if name_of(node) == name]
        yield from ((kind, line) for line in lines or [None])
    for complaint in dict.fromkeys(_COMPLAINT.findall(log.partition("pass_ncnn")[2])):
        yield complaint.strip(), None


def _layout(script: str, results: Sequence[Tensors]) -> dict[str, Any]:
    """Only the script that pnnx writes says which axis of each array it took for the batch."""
    inputs, outputs = (
        [{"name": name, "batch_axis": int(axis)} for name, axis in pattern.findall(script)]
        for pattern in (_INPUT, _OUTPUT)
    )
    if len(outputs) != len(results[0]):
        raise ExportError(
            f"pnnx wrote {len(outputs)} outputs with a batch axis that can be read, and the model "
            f'has {len(results[0])}. Upgrade it with: pip install -U "mmrewrite[ncnn]"'
        )
    for blob, first, last in zip(outputs, results[0], results[-1], strict=True):
        blob["dtype"] = first.numpy(force=True).dtype.name
        blob["shape"] = [m if m == n else -1 for m, n in zip(first.shape, last.shape, strict=True)]
    return {"inputs": inputs, "outputs": outputs}
