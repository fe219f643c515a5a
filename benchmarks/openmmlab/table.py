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
OPENVINO = {"mmseg": "openvino_dynamic-1024x2048", "mmdet": "openvino_dynamic-800x1344"}


def segmenter(name, config, **others):
    return Model(name, "mmseg", config, "mmseg/segmentation_{}.py", **others)


def like_trained(model):
    """Make few classes likely at each place, and keep each box upright and near its anchor."""
    for name, layer in model.named_modules():
        last = name.rstrip(".0123456789").rpartition(".")[2]
        if getattr(layer, "bias", None) is None:
            continue
        if last.endswith(("_cls", "cls_branches")) and last not in ("rpn_cls", "fc_cls"):
            layer.bias -= 5
        elif name.endswith("heatmap_head.2"):
            layer.bias -= 7
        elif last in ("rtm_reg", "conv_reg"):
            layer.bias += 3
        elif last.endswith("_reg"):
            layer.weight *= 0.3


def detector(name, config, kind="detection", **others):
    defaults = {"sizes": ((128, 160), (192, 128)), "scale": (160, 160), "tune": like_trained}
    return Model(name, "mmdet", config, f"mmdet/{kind}/{kind}_{{}}.py", **defaults | others)


FEW_REGIONS = {"model.test_cfg.rpn.max_per_img": 50}  # to save time
BOTH = ("onnxruntime", "openvino")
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
        backends=BOTH,
    ),
    segmenter(
        "PSPNet, sliding",
        "pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-769x769.py",
        options={"model.test_cfg.crop_size": (65, 65), "model.test_cfg.stride": (43, 43)},
    ),
    segmenter("SegFormer", "segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py"),
    detector("RTMDet", "rtmdet/rtmdet_tiny_8xb32-300e_coco.py", backends=BOTH),
    detector("YOLOX", "yolox/yolox_tiny_8xb8-300e_coco.py"),
    detector("RetinaNet", "retinanet/retinanet_r18_fpn_1x_coco.py"),
    detector("Faster R-CNN", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", options=FEW_REGIONS),
    detector(
        "Mask R-CNN",
        "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
        "instance-seg",
        backends=BOTH,
        options=FEW_REGIONS | {"model.test_cfg.rcnn.max_per_img": 10},
    ),
    detector("DETR", "detr/detr_r18_8xb2-500e_coco.py"),
    detector(
        "DINO",
        "dino/dino-4scale_r50_8xb2-12e_coco.py",
        options={"model.num_queries": 100},
        sizes=((128, 160), (160, 192)),  # at 192 x 128, two queries tie for a rank
    ),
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
    detector(
        "FCOS",
        "fcos/fcos_r18_fpn_gn-head-center-normbbox-centeronreg-giou_8xb8-amp-lsj-200e_coco.py",
        further=True,
    ),
    detector("ATSS", "atss/atss_r18_fpn_8xb8-amp-lsj-200e_coco.py", further=True),
    detector("YOLOv3", "yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py", further=True),
    detector("CenterNet", "centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco.py", further=True),
    detector(
        "Cascade R-CNN",
        "cascade_rcnn/cascade-rcnn_r18_fpn_8xb8-amp-lsj-200e_coco.py",
        options=FEW_REGIONS,
        further=True,
    ),
]
