"""The arguments of mmdeploy's tools/deploy.py, which `mmrewrite deploy` accepts too."""

from __future__ import annotations

import argparse

from mmrewrite.errors import ConfigError

_SWITCHES = ("--show", "--dump-info")
_OPTIONS = ("--log-level", "--calib-dataset-cfg", "--uri")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add mmdeploy's three files, and its options, which `--help` doesn't list."""
    parser.add_argument(
        "files", metavar="MODEL_CFG CHECKPOINT IMAGE", nargs="*", help="as mmdeploy takes them"
    )
    for flag in (*_OPTIONS, "--device", "--quant-image-dir"):
        parser.add_argument(flag, help=argparse.SUPPRESS)
    for flag in (*_SWITCHES, "--quant"):
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)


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
    unused = [flag for flag in (*_SWITCHES, *_OPTIONS) if vars(args)[flag[2:].replace("-", "_")]]
    if args.device not in (None, "cpu"):
        unused.append("--device")
    return [f"{flag} is mmdeploy's, and is not acted on." for flag in unused]
