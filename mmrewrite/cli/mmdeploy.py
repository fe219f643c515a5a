"""The arguments of mmdeploy's tools/deploy.py, which `mmrewrite deploy` accepts too."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mmrewrite.errors import ConfigError

if TYPE_CHECKING:
    from mmrewrite.config import DeployConfig
    from mmrewrite.deploy.sources import SourcedModel

_IGNORED = ("--log-level", "--uri")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add mmdeploy's three files and its options. `--help` lists those that have no equivalent."""
    parser.add_argument(
        "files", metavar="MODEL_CFG CHECKPOINT IMAGE", nargs="*", help="as mmdeploy takes them"
    )
    group = parser.add_argument_group("OpenMMLab")
    group.add_argument(
        "--show",
        action="store_true",
        help="open the pictures of both answers, if there is a screen",
    )
    group.add_argument(
        "--dump-info", action="store_true", help="write the JSON files of mmdeploy's SDK"
    )
    group.add_argument(
        "--calib-dataset-cfg", metavar="CONFIG", help="calibrate INT8 on its val_dataloader"
    )
    for flag in (*_IGNORED, "--device", "--quant-image-dir"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    parser.add_argument("--quant", action="store_true", help=argparse.SUPPRESS)


def translate(args: argparse.Namespace) -> list[str]:
    """Rewrite mmdeploy's arguments as mmrewrite's. Return a note for each that has no effect."""
    if args.files:
        if len(args.files) != 3 or args.model or args.checkpoint or args.input:
            raise ConfigError(
                f"{args.files[0]!r} is not understood. After CONFIG, give either --model SPEC, "
                "or the three files MODEL_CFG CHECKPOINT IMAGE."
            )
        model, args.checkpoint, image = args.files
        args.model, args.input = f"mmengine:{model}", [image]
    if args.quant:
        args.cfg_options.insert(0, ("backend_config.precision", "int8"))
    if args.quant_image_dir:
        args.cfg_options.insert(0, ("calib_config.data", args.quant_image_dir))
    unused = [flag for flag in _IGNORED if vars(args)[flag[2:].replace("-", "_")]]
    if args.device not in (None, "cpu"):
        unused.append("--device")
    return [f"{flag} is mmdeploy's, and is not acted on." for flag in unused]


def with_calibration_data(
    args: argparse.Namespace, config: DeployConfig, model: SourcedModel
) -> tuple[DeployConfig, list[str]]:
    """For INT8 without data, take that of `--calib-dataset-cfg` or of the model's config."""
    from mmrewrite.config.files import read_config
    from mmrewrite.libraries.openmmlab.calibration import calibration_keys

    calib, pipeline = dict(config.calib or {}), getattr(model, "pipeline", None)
    reasons = {
        f"the precision is {config.build.precision} and not int8": config.build.precision != "int8",
        "calib_config.data is given": calib.get("data") is not None,
        "the model is not built from an OpenMMLab config": pipeline is None,
    }
    if pipeline is None or any(reasons.values()):
        reason = next(text for text, holds in reasons.items() if holds)
        return config, [f"--calib-dataset-cfg is not acted on, as {reason}."] * bool(
            args.calib_dataset_cfg
        )
    cfg = read_config(args.calib_dataset_cfg) if args.calib_dataset_cfg else vars(model)["cfg"]
    shape = config.ir.input_shape
    keys = calibration_keys(cfg, pipeline, (shape[0], shape[1]) if shape else None)
    note = f"INT8 is calibrated on the {len(keys['data'])} images of {cfg.filename}."
    if calib.get("max_samples"):
        note = note.replace(" on the ", f" on at most {calib['max_samples']} of the ", 1)
    else:
        note += " calib_config.max_samples would take fewer."
    return replace(config, calib=calib | keys), [note]


def sdk_writer(
    args: argparse.Namespace, config: DeployConfig, model: SourcedModel
) -> Callable[[Path], list[str]]:
    """Return what writes the files of `--dump-info` beside a staged network, and lists them.

    Raises `ConfigError` if there can be none.
    """
    from mmrewrite.libraries.openmmlab.sdk import Network, sdk_files
    from mmrewrite.runtime.manifest import read_manifest

    if getattr(model, "cfg", None) is None or config.partition:
        raise ConfigError("It describes a whole model that is built from an OpenMMLab config.")
    contents_for = sdk_files(vars(model)["cfg"], config.raw, args.checkpoint)

    def write(folder: Path) -> list[str]:
        manifest, shape = read_manifest(folder), config.ir.input_shape
        part = manifest.part()
        first = part.signature.inputs[0]
        contents = contents_for(
            Network(
                manifest.backend,
                manifest.precision,
                part.artifact.files,
                first.name,
                [spec.name for spec in part.signature.outputs],
                isinstance(first.shape[0], str),
                (shape[0], shape[1]) if shape else None,
            )
        )
        for name, content in contents.items():
            (folder / name).write_bytes(content)
        return list(contents)

    return write


def show(files: Sequence[Path]) -> list[str]:
    """Open the pictures of the answers in the system's viewer, without waiting. Return notes."""
    pictures = [file for file in files if file.match("output_*.jpg")]
    if not pictures:
        return [
            "--show has no pictures to open. The check of an OpenMMLab model's task draws them."
        ]
    has_screen = sys.platform != "linux" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    if has_screen:
        from PIL import Image, ImageShow

        if all(ImageShow.show(Image.open(file), file.stem) for file in pictures):
            return []
    lack = "image viewer" if has_screen else "screen"
    return [f"--show finds no {lack}. The pictures are {' and '.join(map(str, pictures))}."]
