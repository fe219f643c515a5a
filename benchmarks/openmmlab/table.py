"""The models that are tried, each from a config that its package ships."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Model:
    name: str
    package: str
    config: str  # under the package's .mim/configs
    deploy: str  # under mmdeploy's configs, with {} for the backend's part of the name
    backends: tuple[str, ...] = ("onnxruntime",)
    sizes: tuple[tuple[int, int], ...] = ((96, 128), (160, 112))  # heights and widths to compare at
    scale: tuple[int, int] | None = (128, 96)  # for the test pipeline's resizing, to save time
    options: dict = field(default_factory=dict)  # changes to the model's config
    tune: Callable | None = None  # changes the calibrated model's weights in place
    further: bool = False  # was first tried after the rules were written


# What stands for {} in the name of mmdeploy's OpenVINO config. For ONNX Runtime it is the same
# everywhere.
OPENVINO = {"mmseg": "openvino_dynamic-1024x2048"}


def segmenter(name, config, **others):
    return Model(name, "mmseg", config, "mmseg/segmentation_{}.py", **others)


MODELS = [
    Model(
        "ResNet",
        "mmpretrain",
        "resnet/resnet18_8xb32_in1k.py",
        "mmpretrain/classification_{}.py",
        scale=None,
    ),
    segmenter("FCN", "fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py"),
    segmenter(
        "PSPNet",
        "pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py",
        backends=("onnxruntime", "openvino"),
    ),
    segmenter(
        "PSPNet, sliding",
        "pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-769x769.py",
        options={"model.test_cfg.crop_size": (65, 65), "model.test_cfg.stride": (43, 43)},
    ),
    segmenter("SegFormer", "segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"),
    Model(
        "RTMPose",
        "mmpose",
        "body_2d_keypoint/rtmpose/coco/rtmpose-t_8xb256-420e_coco-256x192.py",
        "mmpose/pose-detection_simcc_{}.py",
        sizes=((256, 192),),  # its head has weights for each position
        scale=None,
    ),
    Model(
        "DBNet",
        "mmocr",
        "textdet/dbnet/dbnet_resnet18_fpnc_1200e_icdar2015.py",
        "mmocr/text-detection/text-detection_{}.py",
        sizes=((96, 128), (160, 96)),
    ),
    Model(
        "CRNN",
        "mmocr",
        "textrecog/crnn/crnn_mini-vgg_5e_mj.py",
        "mmocr/text-recognition/text-recognition_{}.py",
        sizes=((32, 64), (32, 176)),
        scale=None,
    ),
    segmenter(
        "DeepLabV3+",
        "deeplabv3plus/deeplabv3plus_r18-d8_4xb2-80k_cityscapes-512x1024.py",
        further=True,
    ),
    segmenter(
        "UPerNet-Swin",
        "swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py",
        further=True,
    ),
    segmenter(
        "BiSeNetV2",
        "bisenetv2/bisenetv2_fcn_4xb4-160k_cityscapes-1024x1024.py",
        sizes=((96, 128), (160, 96)),
        further=True,
    ),
    segmenter("OCRNet", "ocrnet/ocrnet_hr18s_4xb2-40k_cityscapes-512x1024.py", further=True),
    segmenter("Fast-SCNN", "fastscnn/fast_scnn_8xb4-160k_cityscapes-512x1024.py", further=True),
]
