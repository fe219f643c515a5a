"""mmdeploy's enumerations. A member equals its string, so either works anywhere in mmrewrite."""

from __future__ import annotations

import enum
from typing import Any, Self


class _Names(enum.StrEnum):
    """A name that isn't listed, such as a plugin's backend, makes a member of its own."""

    @classmethod
    def get(cls, value: str) -> Self:
        """Return the member that has this value."""
        for member in cls:
            if member.value == value:
                return member
        return cls(value)

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if not isinstance(value, str):
            return None
        member = str.__new__(cls, value)
        member._name_, member._value_ = value.upper(), value
        return member


class Backend(_Names):
    """A backend's name, as in `backend_config.type`."""

    DEFAULT = "default"
    PYTORCH = "pytorch"
    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"
    TENSORRT = "tensorrt"
    NCNN = "ncnn"
    TORCHSCRIPT = "torchscript"
    EXECUTORCH = "executorch"
    LITERT = "litert"
    AOTINDUCTOR = "aotinductor"
    # A rule may name these, though mmrewrite has no such backend.
    ASCEND = "ascend"
    COREML = "coreml"
    PPLNN = "pplnn"
    RKNN = "rknn"
    SDK = "sdk"
    SNPE = "snpe"
    TVM = "tvm"
    VACC = "vacc"


class IR(_Names):
    """The form of the model that a backend builds from."""

    DEFAULT = "default"
    ONNX = "onnx"
    TORCHSCRIPT = "torchscript"
    PROGRAM = "program"


class Codebase(_Names):
    """An OpenMMLab library, as in `codebase_config.type`."""

    MMACTION = "mmaction"
    MMAGIC = "mmagic"
    MMDET = "mmdet"
    MMDET3D = "mmdet3d"
    MMOCR = "mmocr"
    MMPOSE = "mmpose"
    MMPRETRAIN = "mmpretrain"
    MMRAZOR = "mmrazor"
    MMROTATE = "mmrotate"
    MMSEG = "mmseg"
    MMYOLO = "mmyolo"


class Task(_Names):
    """What a model does, as in `codebase_config.task`."""

    CLASSIFICATION = "Classification"
    INSTANCE_SEGMENTATION = "InstanceSegmentation"
    OBJECT_DETECTION = "ObjectDetection"
    POSE_DETECTION = "PoseDetection"
    ROTATED_DETECTION = "RotatedDetection"
    SEGMENTATION = "Segmentation"
    SUPER_RESOLUTION = "SuperResolution"
    TEXT_DETECTION = "TextDetection"
    TEXT_RECOGNITION = "TextRecognition"
    VIDEO_RECOGNITION = "VideoRecognition"
    VOXEL_DETECTION = "VoxelDetection"
