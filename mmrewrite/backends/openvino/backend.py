"""OpenVINO, from the ONNX model."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmrewrite.backends.base import Artifact, Backend, BuildOptions, Session
from mmrewrite.backends.converters import ConverterFailed, call_converter, refusal
from mmrewrite.backends.onnx_files import line_of, save_onnx
from mmrewrite.backends.openvino.stateful import attention_reader, make_stateful, mark_attention
from mmrewrite.backends.openvino.weights import merge_weights
from mmrewrite.backends.shared_weights import equal_weights, shared_name
from mmrewrite.core.progress import report_progress
from mmrewrite.errors import ConfigError
from mmrewrite.runtime.sessions.openvino import (
    OpenVinoSession,
    StatefulSession,
    compile_model,
    import_openvino,
)

if TYPE_CHECKING:
    import onnx_ir as ir

    from mmrewrite.capture.captured import Captured
    from mmrewrite.capture.locations import Line
    from mmrewrite.runtime.signature import Signature

_NOISE = re.compile(r"^(Exception from|Check '.*' failed at|FrontEnd API failed) .*$", re.MULTILINE)
# These give the same for the nearest 32-bit integer, to which it turns a wider constant.
_SATURATING = ("Slice", "Clip", "Min", "Max", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_DEVICE = re.compile(r"[A-Z]+(\.\d+)?")


class OpenVino(Backend):
    requires = ("openvino",)
    extra = "openvino"
    precisions = ("fp32", "fp16", "int8", "int8_weights", "int4")
    setting_names = ("device",)
    integer_bits = 32
    builds_quickly = True
    keeps_onnx = False

    def validate(self, options: BuildOptions, dynamic_axes: Sequence[str]) -> None:
        super().validate(options, dynamic_axes)
        _device(options.settings)

    def warm_up(self) -> None:
        import_openvino()

    def form(self, signature: Signature) -> str:
        return "onnx"

    def build(self, captured: Captured, folder: Path, options: BuildOptions) -> Artifact:
        model = captured.onnx()
        if wide := list(_wide_constants(model)):
            heading = "OpenVINO computes integers in 32 bits, and these constants need more:"
            raise refusal(heading, wide, self.name)
        if cache := captured.signature.cache:
            mark_attention(model)
        source = save_onnx(model, folder, "source")[0]
        files = [f"{options.stem}.xml", f"{options.stem}.bin"]
        inputs = [
            (v.name, v.dtype.numpy().name, [n if isinstance(n, int) else -1 for n in v.shape])
            for v in model.graph.inputs
            if v.dtype is not None and v.shape is not None  # as they are for all inputs
        ]
        report_progress("Converting to OpenVINO")
        try:
            half = options.precision == "fp16"
            call_converter("OpenVINO", convert, folder, source, files[0], inputs, half, cache)
        except ConverterFailed as error:
            if found := _named_nodes(model, error.said):
                said = " ".join(_NOISE.sub("", error.said).split())
                raise refusal(f"OpenVINO refused these ({said:.500}):", found, self.name) from None
            raise
        variables = {"variables": [name for name, _, _ in inputs[-cache:]]} if cache else {}
        return Artifact(files, {"device": _device(options.settings), "half": half, **variables})

    def build_all(
        self, functions: Mapping[str, Captured], folder: Path, options: BuildOptions
    ) -> dict[str, Artifact]:
        shares = len(functions) > 1 and equal_weights(each.onnx() for each in functions.values())
        artifacts = super().build_all(functions, folder, options)
        if not shares:
            return artifacts
        shared = shared_name(options.precision, ".bin")
        merge_weights((each.files for each in artifacts.values()), folder, shared)
        return {name: replace(a, files=[a.files[0], shared]) for name, a in artifacts.items()}

    def open(self, folder: Path, artifact: Artifact, threads: int | None = None) -> Session:
        device, half = _device(artifact.settings), bool(artifact.settings.get("half"))
        files, exact = (
            [folder / x for x in artifact.files],
            "exact_activations" in artifact.settings,
        )
        model = compile_model(files, device, half, threads, exact)
        variables = artifact.settings.get("variables")
        return StatefulSession(model, variables) if variables else OpenVinoSession(model)


def convert(source: str, target: str, inputs: Sequence[Any], half: bool, cache: int) -> None:
    """The reader drops inputs that are never used, so each is given with its dtype and shape."""
    import numpy as np

    ov = import_openvino()
    core = ov.Core()
    core.add_extension(attention_reader())
    model = core.read_model(source)
    read = {name: p for p in model.get_parameters() for name in p.output(0).get_names()}
    parameters = [
        read[name] if name in read else ov.opset13.parameter(shape, np.dtype(dtype), name)
        for name, dtype, shape in inputs
    ]
    for parameter, (name, _, _) in zip(parameters, inputs, strict=True):
        parameter.output(0).get_tensor().add_names({name})
    model = ov.Model(model.get_results(), parameters, "model")
    ov.save_model(make_stateful(model, cache) if cache else model, target, half)


def _device(settings: Any) -> str:
    device = settings.get("device", "CPU")
    if not isinstance(device, str) or not _DEVICE.fullmatch(device.upper()):
        raise ConfigError(f"backend_config.device must be CPU, GPU, GPU.1 or NPU, not {device!r}.")
    return device.upper()


def _wide_constants(model: ir.Model) -> Iterator[tuple[str, Line | None]]:
    """Find int64 constants beyond 32 bits. The ends of its range stand for infinity."""
    import onnx_ir as ir

    nodes = [node for node in model.graph.all_nodes() if node.op_type not in _SATURATING]
    uses = [(value, node) for node in nodes for value in node.inputs if value is not None]
    for value, node in uses + [(value, value.producer()) for value in model.graph.outputs]:
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is not None and tensor.dtype == ir.DataType.INT64:
            numbers = tensor.numpy()
            wide = numbers[(numbers != numbers.astype("int32")) & (abs(numbers / 2**63) < 1)]
            if wide.size:
                yield str(wide[0]), line_of(node)


def _named_nodes(model: ir.Model, message: str) -> list[Any]:
    """Find the nodes that an error names, or failing that those of the types that it lists."""
    nodes, words = list(model.graph.all_nodes()), set(re.findall(r"\w+", message))
    lists = " ".join(re.findall(r"(?:for operations|is failed for): (.*)", message))
    types = set(re.findall(r"\w+", lists))
    found = [n for n in nodes if n.name in words] + [n for n in nodes if n.op_type in types]
    return [(node.op_type, line_of(node)) for node in found]
