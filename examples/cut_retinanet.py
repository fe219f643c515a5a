"""A config that exports torchvision's RetinaNet without its resizing and its post-processing.

    mmrewrite deploy examples/cut_retinanet.py --work-dir work_dirs/retinanet

The file takes a normalised batch, and gives each anchor's class logits and box offsets.
`mmrewrite graph --config examples/cut_retinanet.py` lists the other places to cut at.
"""

model = "torchvision:retinanet_resnet50_fpn"
# Random weights and small images keep this quick and offline. Add --checkpoint for real weights.
model_options = {"weights": None, "weights_backbone": None, "min_size": 256, "max_size": 256}
inputs = ["1x3x256x256"]

backend_config = {"type": "onnxruntime"}
partition_config = {
    "partition_cfg": [
        {
            "save_file": "retinanet.onnx",
            "start": "backbone:input",
            "end": "head:output",
            "input_names": ["images"],
            "dynamic_axes": {"images": {0: "batch"}},
        }
    ]
}
