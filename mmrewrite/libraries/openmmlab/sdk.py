"""`deploy.json`, `pipeline.json` and `detail.json`: a deployment as mmdeploy's SDK reads it."""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mmrewrite
from mmrewrite import ConfigError
from mmrewrite.libraries.openmmlab.outputs.contract import codebase_config
from mmrewrite.libraries.openmmlab.pipeline import steps_of, type_of
from mmrewrite.plugins import summarize

Json = dict[str, Any]

_DICTIONARY = "dict_file.txt"
_META_KEYS = (
    *("filename", "ori_filename", "ori_shape", "img_shape", "pad_shape", "scale_factor"),
    *("flip", "flip_direction", "img_norm_cfg", "valid_ratio"),
)
_MODULES = {"mmpretrain": "mmcls", "mmyolo": "mmdet"}  # the SDK's names, where they differ


@dataclass(frozen=True)
class Network:
    """What was exported. `files` are the backend's, the main one first."""

    backend: str
    precision: str
    files: Sequence[str]
    input_name: str
    output_names: Sequence[str]
    is_batched: bool
    size: tuple[int, int] | None  # the config's `input_shape`, as width and height


class _Parts(NamedTuple):
    """What differs between tasks."""

    kind: str  # the SDK's class
    name: str
    transforms: list[Json]
    component: str
    params: Json


class _Given(NamedTuple):
    cfg: Any  # the model's config
    options: Mapping[str, Any]  # codebase_config
    size: tuple[int, int] | None


def sdk_files(
    cfg: Any, deploy_cfg: Any, checkpoint: str | None
) -> Callable[[Network], dict[str, bytes]]:
    """Return the function from the network to the files' contents by name.

    A config that can't be described raises `ConfigError` at once, before the export.
    """
    options = codebase_config(deploy_cfg)
    task, codebase = (str(getattr(x, "value", x)) for x in map(options.get, ("task", "type")))
    if task not in _TASKS or options.get("raw_outputs"):
        raise ConfigError(
            f"mmdeploy's SDK needs the outputs of a codebase_config.task: {', '.join(_TASKS)}."
        )

    def parts_for(size: tuple[int, int] | None) -> _Parts:
        try:
            return _TASKS[task](_Given(copy.deepcopy(cfg), options, size))
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ConfigError(
                f"{cfg.filename} isn't laid out as the SDK expects of {task} ({summarize(error)})."
            ) from error

    further = _dictionary(cfg) if parts_for(None).kind == "TextRecognizer" else {}
    version = getattr(sys.modules.get(codebase), "__version__", None)
    about = {"task": task, "codebase": codebase, "version": version, "pth": checkpoint}
    detail = {
        "version": mmrewrite.__version__,
        "codebase": {**about, "config": cfg.filename},
        "codebase_config": options,
        "onnx_config": deploy_cfg.get("ir_config") or deploy_cfg.get("onnx_config") or {},
        **{key: deploy_cfg.get(key) or {} for key in ("backend_config", "calib_config")},
    }

    def files(network: Network) -> dict[str, bytes]:
        parts = parts_for(network.size)
        contents = {
            "deploy.json": _deploy(parts, network, list(further)),
            "pipeline.json": _pipeline(parts, network, _MODULES.get(codebase, codebase)),
            "detail.json": detail,
        }
        texts = {name: json.dumps(x, indent=4, default=_plain) for name, x in contents.items()}
        return {**{name: text.encode() for name, text in texts.items()}, **further}

    return files


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", str(value))


def _deploy(parts: _Parts, network: Network, customs: list[str]) -> Json:
    model = {
        "name": parts.name,
        "net": network.files[0],
        "weights": next((name for name in network.files if name.endswith(".bin")), ""),
        "backend": network.backend,
        "precision": network.precision.upper(),
        "batch_size": 1,
        "dynamic_shape": network.is_batched,
    }
    version = mmrewrite.__version__
    return {"version": version, "task": parts.kind, "models": [model], "customs": customs}


def _pipeline(parts: _Parts, network: Network, module: str) -> Json:
    def stage(module: str, name: str, takes: list[str], gives: str, **more: Any) -> Json:
        ends = {"input": takes, "output": [gives]}
        return {"type": "Task", "module": module, "name": name, **ends, **more}

    by_place = network.backend == "torchscript"
    ports = {
        "input_map": {"img": "#0" if by_place else network.input_name},
        "output_map": {x: f"#{n}" for n, x in enumerate(network.output_names) if by_place},
    }
    takes = ["infer_output"] if parts.kind == "Classifier" else ["prep_output", "infer_output"]
    last = {"component": parts.component, "params": parts.params}
    tasks = [
        stage("Transform", "Preprocess", ["img"], "prep_output", transforms=parts.transforms),
        stage(
            "Net",
            parts.name,
            ["prep_output"],
            "infer_output",
            is_batched=network.is_batched,
            **ports,
        ),
        stage(module, "postprocess", takes, "post_output", **last),
    ]
    return {"pipeline": {"input": ["img"], "output": ["post_output"], "tasks": tasks}}


def _transforms(given: _Given, pads: bool, meta_keys: Sequence[str] = _META_KEYS) -> list[Json]:
    """The pipeline's steps in the SDK's words, then the data preprocessor's."""
    *steps, pack = ({**step, "type": type_of(step)} for step in steps_of(given.cfg))
    if not steps or steps[0]["type"] != "LoadImageFromFile":
        steps = [{"type": "LoadImageFromFile"}, *(x for x in steps if x["type"] != "LoadImage")]
    if not pack["type"].startswith("Pack"):
        raise ValueError(f"its test pipeline ends with {pack['type']}")
    steps = [_spelt(step, given.size) for step in steps]
    cfg = given.cfg.model.get("data_preprocessor") or given.cfg.get("data_preprocessor") or {}
    steps.append(
        {
            "type": "Normalize",
            "to_rgb": cfg.get("bgr_to_rgb", cfg.get("to_rgb", False)),
            "mean": cfg.get("mean") or [0, 0, 0],
            "std": cfg.get("std") or [1, 1, 1],
        }
    )
    if pads:
        divisor = 1 if given.size else cfg.get("pad_size_divisor", 1)
        steps.append({"type": "Pad", "size_divisor": divisor})
    steps.append(
        {"type": "DefaultFormatBundle"} if pads else {"type": "ImageToTensor", "keys": ["img"]}
    )
    keys = list(dict.fromkeys([*meta_keys, *pack.get("meta_keys", ())]))
    return [*steps, {"type": "Collect", "keys": ["img"], "meta_keys": keys}]


def _spelt(step: Json, size: tuple[int, int] | None) -> Json:
    kind = step["type"]
    if size and kind in ("Resize", "ShortScaleAspectJitter"):
        return {"type": "Resize", "keep_ratio": False, "size": size}
    if kind == "Resize":
        return {("size" if key == "scale" else key): value for key, value in step.items()}
    if kind == "ResizeEdge":
        return {"type": "Resize", "keep_ratio": True, "size": (step["scale"], -1)}
    if size and kind == "Pad" and "size" in step:
        return {**step, "size": size}
    if size and kind == "RescaleToHeight":
        return {**step, "height": size[1], "min_width": size[0], "max_width": size[0]}
    if kind == "RandomCenterCropPad" and step["test_pad_mode"][0] == "logical_or":
        mask, added = step["test_pad_mode"][1], step["test_pad_add_pix"]
        return {"type": "Pad", "logical_or_val": mask, "add_pix_val": added}
    return step


def _classification(given: _Given) -> _Parts:
    model = given.cfg.model
    kind, params = type_of(model.head), _without_type(model.head)
    topk = params.get("topk", 1)
    params["topk"] = topk if isinstance(topk, int) else max(topk)
    kind = "LinearClsHead" if kind in ("EfficientFormerClsHead", "StackedLinearClsHead") else kind
    transforms = _transforms(given._replace(size=None), pads=False)
    return _Parts("Classifier", type_of(model.backbone).lower(), transforms, kind, params)


def _segmentation(given: _Given) -> _Parts:
    head = _last(given.cfg.model.decode_head)
    params = {**head, "with_argmax": given.options.get("with_argmax", True)}
    name = type_of(head).removesuffix("Head").lower()
    keys = ("img_shape", "pad_shape", "ori_shape", "img_norm_cfg", "scale_factor")
    return _Parts("Segmentor", name, _transforms(given, False, keys), "ResizeMask", params)


def _detection(given: _Given) -> _Parts:
    params = dict(given.cfg.model.get("test_cfg") or {})
    lifted = {"rpn": ("min_bbox_size",), "rcnn": ("score_thr", "mask_thr_binary")}
    for stage, keys in lifted.items():
        params |= {key: x for key in keys if (x := (params.get(stage) or {}).get(key)) is not None}
    if "mask_thr" in params:
        params["mask_thr_binary"] = params["mask_thr"]
    component = "ResizeBBox"
    if "mask_thr_binary" in params:
        is_pasted = (given.options.get("post_processing") or {}).get("export_postprocess_mask")
        component = "ResizeInstanceMask"
        params["is_resize_mask"] = not (is_pasted and "rcnn" in params)
    transforms = _transforms(given, True, (*_META_KEYS, "pad_param"))
    return _Parts("Detector", _name(given), transforms, component, params)


_POSE_CODECS: Mapping[str, tuple[str, Json]] = {
    "MSRAHeatmap": ("TopdownHeatmapSimpleHeadDecode", {"post_process": "default"}),
    "UDPHeatmap": ("TopdownHeatmapSimpleHeadDecode", {"post_process": "default", "use_udp": True}),
    "MegviiHeatmap": ("TopdownHeatmapSimpleHeadDecode", {"post_process": "megvii"}),
    "SimCCLabel": ("SimCCLabelDecode", {}),
    "RegressionLabel": ("DeepposeRegressionHeadDecode", {}),
    "IntegralRegressionLabel": ("DeepposeRegressionHeadDecode", {}),
}


def _pose(given: _Given) -> _Parts:
    codec = _last(given.cfg.codec)
    component, more = _POSE_CODECS[type_of(codec)]
    params = {**(given.cfg.model.get("test_cfg") or {}), **codec, **more}
    if component == "SimCCLabelDecode":
        params["export_postprocess"] = given.options.get("export_postprocess", False)
    if params.get("post_process") == "megvii":
        params["modulate_kernel"] = given.cfg.kernel_sizes[-1]
    size = given.size or codec["input_size"]
    keys = ("img_shape", "pad_shape", "ori_shape", "img_norm_cfg", "scale_factor")
    transforms = _transforms(given, False, (*keys, "bbox_score", "center", "scale"))
    for step in transforms:
        if step["type"] == "GetBBoxCenterScale":
            step.update(type="TopDownGetBboxCenterScale", image_size=size)
            step.setdefault("padding", 1.25)
        elif step["type"] == "TopdownAffine":
            step.update(type="TopDownAffine", image_size=size)
            del step["input_size"]
    return _Parts("PoseDetector", _name(given), transforms, component, params)


def _text_detection(given: _Given) -> _Parts:
    component = type_of(given.cfg.model.det_head)
    return _Parts("TextDetector", _name(given), _transforms(given, True), component, {})


def _text_recognition(given: _Given) -> _Parts:
    decoder = given.cfg.model.decoder
    converters = {"CTCPostProcessor": "CTCConvertor", "AttentionPostprocessor": "AttnConvertor"}
    component = converters[type_of(decoder.postprocessor)]
    ignored = decoder.postprocessor.get("ignore_chars", ["padding"])
    params = {**decoder.dictionary, "dict_file": _DICTIONARY, "ignore_chars": ignored}
    return _Parts("TextRecognizer", _name(given), _transforms(given, True), component, params)


def _dictionary(cfg: Any) -> dict[str, bytes]:
    return {_DICTIONARY: Path(cfg.model.decoder.dictionary.dict_file).read_bytes()}


def _name(given: _Given) -> str:
    return type_of(given.cfg.model).lower()


def _last(one_or_several: Any) -> Any:
    return one_or_several[-1] if isinstance(one_or_several, (list, tuple)) else one_or_several


def _without_type(config: Mapping[str, Any]) -> Json:
    return {key: value for key, value in config.items() if key != "type"}


_TASKS: Mapping[str, Callable[[_Given], _Parts]] = {
    "Classification": _classification,
    "Segmentation": _segmentation,
    "ObjectDetection": _detection,
    "PoseDetection": _pose,
    "TextDetection": _text_detection,
    "TextRecognition": _text_recognition,
}
