"""OpenMMLab's models through mmdeploy's own configs and command, against their own `predict`.

    python benchmarks/openmmlab/run.py MMDEPLOY [NAME ...] [--backend B] [--table FILE]

MMDEPLOY is a checkout of mmdeploy, for its configs. Each model gets seeded random weights, and is
deployed with `mmrewrite deploy DEPLOY_CFG MODEL_CFG CHECKPOINT IMAGE`. Its file then runs in the
bare runtime, at each size of the model's row and in a batch of two. The time is the command's
wall time, check included.
"""

import argparse
import contextlib
import sys
import tempfile
import time
import traceback
from pathlib import Path

import onnx
import torch
from PIL import Image

import mmrewrite.cli.main
from mmrewrite.core.telemetry import disable_telemetry
from mmrewrite.libraries.openmmlab.imports import import_codebase
from mmrewrite.runtime.sessions.openvino import import_openvino

sys.path.insert(0, str(Path(__file__).parent))
from answers import TASKS
from table import MODELS, OPENVINO
from weights import calibrate, images

HEADER = "| Model | Task | Backend | Result | Opset | Seconds |\n|---|---|---|---|--:|--:|"


def build(row, task):
    """Return the config's path, the changes to it, the calibrated model and its input channels."""
    from mmengine import Config
    from mmengine.registry import MODELS as REGISTRY
    from mmengine.registry import init_default_scope

    path = Path(import_codebase(row.package).__file__).parent / ".mim/configs" / row.config
    cfg, options = Config.fromfile(path), dict(row.options)
    for index, step in enumerate(cfg.test_dataloader.dataset.get("pipeline") or ()):
        for key in {"scale", "size"} & set(step) if row.scale else ():
            options[f"test_dataloader.dataset.pipeline.{index}.{key}"] = row.scale
    cfg.merge_from_dict(options)
    if cfg.get("data_preprocessor"):
        cfg.model.setdefault("data_preprocessor", cfg.data_preprocessor)
    init_default_scope(row.package)
    torch.manual_seed(0)
    model = REGISTRY.build(cfg.model).eval()
    first = next(x for x in model.modules() if isinstance(x, torch.nn.Conv2d))
    channels = min(first.in_channels, 3)  # YOLOX's takes four pixels
    count = 24 if row.package == "mmdet" else 4  # or scores reach 1 on an image of another tint
    calibrate(model, lambda: task.predict(model, images(count, channels, row.sizes[0], seed=0)))
    if row.tune:
        with torch.no_grad():
            row.tune(model)
    return path, options, model, channels


def open_file(folder, backend):
    """Return a function from a batch to the outputs by name."""
    if backend == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / "end2end.onnx")
        names = [each.name for each in session.get_outputs()]
        return lambda x: dict(zip(names, session.run(None, {"input": x}), strict=True))

    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = import_openvino().Core().compile_model(folder / "end2end.xml", "CPU", settings)
    return lambda x: {port.any_name: value for port, value in compiled({"input": x}).items()}


def attempt(row, backend, mmdeploy, folder, extra):
    """Return the cells of one row of the table."""
    from mmengine import Config

    kind = OPENVINO[row.package] if backend == "openvino" else f"{backend}_dynamic"
    deploy = mmdeploy / "configs" / row.deploy.format(kind)
    name = Config.fromfile(deploy).codebase_config.task
    task, out = TASKS[name], folder / backend
    path, options, model, channels = build(row, task)
    torch.save({"state_dict": model.state_dict()}, folder / "weights.pth")
    pixels = (images(1, 3, row.sizes[0], seed=1)[0] * 58 + 116).clamp(0, 255).byte()
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(folder / "image.png")
    words = [deploy, path, folder / "weights.pth", folder / "image.png", "--work-dir", out, *extra]
    if options:
        words += ["--model-options", *(f"{key}={value!r}" for key, value in options.items())]
    if backend == "openvino":  # its configs ask for an example of two megapixels
        shapes = [{"opt_shapes": {"input": [1, channels, *row.sizes[0]]}}]
        words += ["--cfg-options", f"backend_config.model_inputs={shapes}"]
    start = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        status = mmrewrite.cli.main.main(["deploy", *map(str, words)])
    seconds = f"{time.perf_counter() - start:.0f}"
    if status:
        return row.name, name, backend, "refused", "", seconds
    result = judge(task, model, open_file(out, backend), channels, row.sizes)
    return row.name, name, backend, result, opset_of(out), seconds


@torch.no_grad()
def judge(task, model, file, channels, sizes):
    for seed, (count, size) in enumerate([*((1, size) for size in sizes), (2, sizes[-1])], 2):
        inputs = images(count, channels, size, seed)
        try:
            task.compare(model, inputs, file(inputs.numpy()), task.predict(model, inputs))
        except AssertionError as error:
            return f"WRONG at {list(inputs.shape)}: {error}"
    return "matches"


def opset_of(folder):
    files = (onnx.load(path, load_external_data=False) for path in folder.glob("*.onnx"))
    return next((str(x.version) for f in files for x in f.opset_import if not x.domain), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mmdeploy", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")
    parser.add_argument("--backend", choices=("onnxruntime", "openvino"))
    parser.add_argument("--further", action="store_true", help="only the further architectures")
    parser.add_argument("--table", type=Path, help="write the results there, as Markdown")
    parser.add_argument("--keep", type=Path, help="keep the files in this folder")
    parser.epilog = "Any other option goes to `mmrewrite deploy`."
    args, extra = parser.parse_known_args()
    if unknown := set(args.names) - {row.name for row in MODELS}:
        parser.error(f"no model is called {', '.join(sorted(unknown))}")
    disable_telemetry()
    lines, failures = [HEADER], 0
    for row in MODELS:
        if (args.names and row.name not in args.names) or (args.further and not row.further):
            continue
        for backend in (each for each in row.backends if args.backend in (None, each)):
            with tempfile.TemporaryDirectory() as temporary:
                folder = (args.keep or Path(temporary)) / row.name
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    cells = attempt(row, backend, args.mmdeploy, folder, extra)
                except Exception as error:
                    traceback.print_exc()
                    cells = row.name, "", backend, f"ERROR: {type(error).__name__}", "", ""
            failures += cells[3] != "matches"
            lines.append(f"| {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    if args.table:
        args.table.write_text("\n".join(lines) + "\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
