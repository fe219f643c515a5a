"""Whole applications from installed libraries, unedited and at dynamic sizes. See judge.py."""

import os
import tempfile

import torch
import torch.nn as nn
import torch.nn.functional as F

HW = {2: "h", 3: "w"}
BHW = {0: "batch", 2: "h", 3: "w"}


class Around(nn.Module):
    """Calls `function(*inputs, network)`."""

    def __init__(self, function, network=None):
        super().__init__()
        self.function, self.network = function, network

    def forward(self, *inputs):
        return self.function(*inputs, self.network)


def monai_sliding_window():
    """MONAI's sliding-window inference over volumes, blended with a Gaussian."""
    from monai.inferers import sliding_window_inference

    def segment(volume, network):
        return sliding_window_inference(volume, (8, 8, 8), 4, network, mode="gaussian")

    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv3d(4, 2, 3, padding=1))
    sizes = (12, 18, 10), (8, 8, 8), (5, 23, 9), (21, 6, 30)
    volumes = [(torch.randn(1, 1, *size),) for size in sizes]
    return Around(segment, network).eval(), volumes, [{2: "d", 3: "h", 4: "w"}]


def kornia_clahe():
    """kornia's contrast-limited adaptive histogram equalization."""
    from kornia.enhance import equalize_clahe

    torch.manual_seed(0)
    shapes = (2, 1, 40, 52), (1, 1, 64, 64), (3, 1, 33, 90), (1, 1, 130, 17)
    images = [(torch.rand(shape) ** 2,) for shape in shapes]
    return Around(lambda image, _: equalize_clahe(image)), images, [BHW]


def _offline_ultralytics():
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")  # it sends statistics otherwise
    os.environ["YOLO_CONFIG_DIR"] = tempfile.mkdtemp()


def _detect(image, network, side=96):
    from ultralytics.utils.nms import non_max_suppression
    from ultralytics.utils.ops import scale_boxes

    h, w = image.shape[2:]
    ratio = min(side / h, side / w)
    new_h, new_w = max(round(h * ratio), 1), max(round(w * ratio), 1)
    top, left = round((side - new_h) / 2 - 0.1), round((side - new_w) / 2 - 0.1)
    fitted = F.interpolate(image, (new_h, new_w), mode="bilinear")
    boxed = F.pad(fitted, (left, side - new_w - left, top, side - new_h - top), value=114 / 255)
    found = non_max_suppression(network(boxed))[0]
    found[:, :4] = scale_boxes((side, side), found[:, :4], (h, w))
    return found


def _photos(*sizes):
    """Smooth noise, which keeps its contrast at any scale."""
    return [(F.interpolate(torch.rand(1, 3, 9, 9), size, mode="bicubic"),) for size in sizes]


def letterboxed_yolo():
    """Letterbox, YOLO11n with random weights, Ultralytics' NMS, and scaling the boxes back."""
    _offline_ultralytics()
    import torchvision  # noqa: F401 (Ultralytics takes its NMS if it has been imported)
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    network = DetectionModel("yolo11n.yaml", nc=3, verbose=False)
    for layer in network.modules():  # or the signal dies away, and all scores tie
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.25)
    with torch.no_grad():
        network.train()(torch.cat([image for (image,) in _photos(*[(96, 96)] * 16)]))
        for branch in network.model[-1].cv3:
            branch[-1].weight *= 2
            branch[-1].bias.fill_(-1.3)
    images = _photos((60, 90), (120, 75), (96, 96), (200, 310))
    return Around(_detect, network).eval(), images, [HW]


def diffusers_conditional_unet():
    """diffusers' conditional UNet, which passes sizes to its upsamplers only at odd sizes."""
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        block_out_channels=(8, 16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=12,
    )
    sizes = (2, 16, 24, 7), (3, 13, 9, 5), (1, 8, 12, 11), (2, 10, 16, 3), (1, 17, 20, 1)
    inputs = [
        (torch.randn(batch, 4, h, w), torch.randint(1000, (batch,)), torch.randn(batch, words, 12))
        for batch, h, w, words in sizes
    ]
    return unet.eval(), inputs, [BHW, {0: "batch"}, {0: "batch", 1: "words"}]


CASES = {
    name: case
    for name, case in list(globals().items())
    if name[0] != "_" and type(case).__name__ == "function" and case.__module__ == __name__
}
