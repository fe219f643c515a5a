"""Options that several commands share, and the config, model and example that they name."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence

from mmrewrite.cli.pairs import add_pairs
from mmrewrite.cli.terminal import Terminal
from mmrewrite.config import DeployConfig, parse_config, read_config
from mmrewrite.core.progress import report_progress
from mmrewrite.deploy import sources
from mmrewrite.deploy.sources import Example, SourcedModel
from mmrewrite.errors import ConfigError, MismatchError
from mmrewrite.runtime.tasks.loading import TASK_FILE


def add_config_options(parser: argparse.ArgumentParser, positional: bool = False) -> None:
    """Add CONFIG, as a positional argument or as `--config`, and `--cfg-options`."""
    parser.add_argument(
        "config" if positional else "--config",
        metavar="CONFIG",
        help="a .py, .yaml or .json file, or a backend's name",
    )
    add_pairs(parser, "--cfg-options", "override the config, as in backend_config.precision=fp16")


def add_value_ranges_option(parser: argparse.ArgumentParser) -> None:
    """Add `--value-ranges`."""
    add_pairs(parser, "--value-ranges", "an input's least and greatest value, as in ids=0,50256")


def add_model_options(parser: argparse.ArgumentParser, inputs: bool = True) -> None:
    """Add the options that name a model and its weights, and with `inputs` its example."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        metavar="SPEC",
        help="torchvision:NAME, timm:NAME, hf:NAME, ultralytics:FILE, file.py:factory or "
        "package.module:factory",
    )
    group.add_argument(
        "--checkpoint", metavar="FILE", help="weights, as .pth, .safetensors or a folder of shards"
    )
    group.add_argument(
        "--checkpoint-key",
        metavar="KEY",
        help="which of the checkpoint's sets of weights to take, as in state_dict_ema",
    )
    if inputs:
        group.add_argument(
            "--input",
            metavar="FILE_OR_SHAPE",
            nargs="+",
            action="extend",
            default=[],
            help="1x3x224x224, 1x16:int64, a .npy, .npz or .pt file, an image or a text; "
            "NAME=VALUE for a keyword",
        )
    add_pairs(group, "--model-options", "keywords for building the model, as in num_classes=10")
    group.add_argument(
        "--trust-code",
        action="store_true",
        help="run code that comes with a hub model, or with a deployment",
    )


def config_from(args: argparse.Namespace, terminal: Terminal) -> DeployConfig:
    """Read CONFIG with its overrides. A command without one gets the defaults."""
    name, options = getattr(args, "config", None), dict(getattr(args, "cfg_options", ()))
    backend = getattr(args, "backend", None)
    report_progress("Starting PyTorch and reading the config")
    config = parse_config(read_config(name, options) if name or options else None, backend)
    terminal.notes(config.ignored)
    return config


def model_from(args: argparse.Namespace, terminal: Terminal, config: DeployConfig) -> SourcedModel:
    """Build the model that the options name, or else the config. Call this while `working()`."""
    spec = config.model_spec(
        model=args.model, checkpoint=args.checkpoint, checkpoint_key=args.checkpoint_key
    )
    if spec.model is None:
        raise ConfigError("No model is named. Give --model SPEC, or `model` in the config.")
    model = sources.load_model(
        spec.model,
        None if spec.checkpoint is None else os.path.expanduser(spec.checkpoint),
        checkpoint_key=spec.checkpoint_key,
        trust_code=args.trust_code,
        options=spec.model_options | dict(args.model_options),
        block_plugins=config.block_plugins,
    )
    folder = getattr(args, "folder", None) or getattr(args, "target", None)
    has_task = getattr(args, "task", None) or config.raw.get("task_config")
    has_task = has_task or (folder and os.path.isfile(folder / TASK_FILE))
    terminal.notes([x for x in model.notes if not (has_task and x.startswith("Without --task"))])
    return model


def example_from(config: DeployConfig, model: SourcedModel, inputs: Sequence[str]) -> Example:
    """Use `inputs`, else the config's, else its usual shapes, else the model's own example."""
    usual = [each.opt for each in config.ranges.values() if each.opt]
    given = inputs or config.written_inputs() or ["x".join(map(str, shape)) for shape in usual]
    shape = config.ir.input_shape
    size = (shape[0], shape[1]) if shape else None
    if size is None and len(usual) == 1 and len(usual[0]) == 4:
        size = usual[0][3], usual[0][2]
    return sources.read_inputs(model, given, size)


@contextlib.contextmanager
def spelling_out_the_model(args: argparse.Namespace) -> Iterator[None]:
    """Fill in the user's own options where a mismatch's message says `--model SPEC`."""
    try:
        yield
    except MismatchError as error:
        words = ["--trust-code"] if args.trust_code else []
        for name in ("model", "checkpoint", "checkpoint_key", "config"):
            words += [f"--{name.replace('_', '-')}", vars(args)[name]] if vars(args)[name] else []
        for name in ("model_options", "cfg_options"):
            pairs = [f"{key}={value!r}" for key, value in vars(args)[name]]
            words += [f"--{name.replace('_', '-')}", *pairs] if pairs else []
        error.args = (str(error).replace("--model SPEC", shlex.join(words)),)
        raise
