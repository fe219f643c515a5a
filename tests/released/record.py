"""Store what the installed mmrewrite writes, as test data: `python record.py NEW_FOLDER`.

data/ was made by release 0.1.0 from data/configs. Later releases must open it, so
never write it again. The folders of the machine are taken out of each file. Reports are large, so
only one is kept, with two of its rules.

AOTInductor's package and TensorRT's engine are not here: they are machine code for one processor.
"""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import onnx
import torch
from stored_models import (
    Accumulator,
    ConvNet,
    Gram,
    Mixer,
    Residual,
    Traceable,
    image,
    traceable_arguments,
    wave,
)

import mmrewrite
from mmrewrite.cli.main import main
from mmrewrite.graph import trace_module
from mmrewrite.quantization import DEFAULT_PATCHES

CONFIGS = Path(__file__).absolute().parent / "data/configs"
BATCH = {0: mmrewrite.Axis("batch", max=4)}
HEIGHT = {2: mmrewrite.Axis("height", min=4, max=16)}
SAMPLES = [(image() * (1 + n / 8),) for n in range(8)]
EXPORTS = {
    "onnxruntime": {"cfg": CONFIGS / "named.py"},
    "fp16": {"cfg": {"backend_config": {"precision": "fp16"}}},
    "openvino": {"backend": "openvino", "dynamic_axes": [BATCH | HEIGHT]},
    "tensorrt": {"cfg": CONFIGS / "tensorrt.yaml"},
    "ncnn": {"backend": "ncnn", "dynamic_axes": [HEIGHT]},
    "executorch": {"backend": "executorch", "dynamic_axes": [BATCH | HEIGHT]},
    "torchscript": {"backend": "torchscript", "dynamic_axes": [BATCH | HEIGHT]},
    "parts": {"cfg": CONFIGS / "parts.json", "dynamic_axes": [BATCH]},
}


def without_folders(text):
    return re.sub(r"(?<![\w<.:/])(?:/[\w.-]+)+/(?=[\w-])", "", text)


def clean(file):
    if file.match("onnxruntime/report.json"):
        report = json.loads(without_folders(file.read_text("utf-8")))
        report["rules"] = dict([*report["rules"].items()][:2])
        file.write_text(json.dumps(report, indent=1) + "\n", "utf-8")
    elif file.stem == "report":
        file.unlink()
    elif file.suffix in (".json", ".xml"):
        file.write_text(without_folders(file.read_text("utf-8")), "utf-8")
    elif file.suffix == ".onnx":
        model = onnx.load(file)
        for entry in (entry for node in model.graph.node for entry in node.metadata_props):
            entry.value = without_folders(entry.value)
        onnx.save(model, file)
    elif file.name == "end2end.pt":
        with zipfile.ZipFile(file) as archive:
            kept = {n: archive.read(n) for n in archive.namelist() if not n.endswith(".debug_pkl")}
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in kept.items():
                archive.writestr(name, content)


def without_folder(function):
    """A trace keeps the file name of the code that it ran."""
    code = function.__code__
    function.__code__ = code.replace(co_filename=Path(code.co_filename).name)
    return function


@without_folder
def save_modules(folder):
    for kind in (Traceable, Mixer):
        without_folder(kind.forward)
    traced = trace_module(Traceable(), *traceable_arguments(3))
    edited = traced.flatten()
    right = edited.graph.get_method_by_type("chunk").as_unique().outputs[1]
    edited.graph.add_output(edited.graph.insert_function(torch.nn.Tanh(), right))
    edited.graph.compile()
    torch.save({"traced": traced, "edited": edited}, folder / "traced.pt")

    quantized = mmrewrite.quantize(ConvNet(), SAMPLES)
    patched = mmrewrite.quantize(Gram(), [(wave(3, 4),)], patches=DEFAULT_PATCHES, max_error=0.5)
    residual = mmrewrite.quantize(Residual(), SAMPLES)
    cases = [(quantized, image()), (patched, wave(3, 4)), (residual, image())]
    with torch.no_grad():
        saved = [(model, model.state_dict(), x, model(x)) for model, x in cases]
    torch.save(saved, folder / "quantized.pt")
    mmrewrite.export(quantized, (image(),), work_dir=folder / "int8")


def record(folder):
    folder.mkdir()
    save_modules(folder)
    mmrewrite.export(Accumulator(), (wave(3), wave(3) / 2), work_dir=folder / "in_place")
    for name, options in EXPORTS.items():
        mmrewrite.export(ConvNet(), (image(),), work_dir=folder / name, **options)
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[:2])
    main(["matrix", str(CONFIGS / "matrix.yaml"), "--work-dir", str(folder / "matrix")])
    shutil.move(folder / "matrix/results.json", folder)
    shutil.rmtree(folder / "matrix")
    for file in sorted(folder.rglob("*")):
        clean(file)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
