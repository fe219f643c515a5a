"""RTMDet-tiny: what its post-processing adds to the network's latency.

    python benchmarks/openmmlab/latency.py MMDEPLOY [--rounds 30] [--work-dir DIR]

Both files come from mmdeploy's dynamic ONNX Runtime config, one of them with `raw_outputs`. They
run in turns at one thread, on 640 x 640 pixels, and a time is the median CPU time. The weights are
random, and shifted so that 20,000 scores pass the model's own threshold of 0.001.
Files that are in DIR already are used again.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import mmrewrite
from mmrewrite.runtime.sessions.onnxruntime import open_onnx

sys.path.extend(map(str, Path(__file__).parents[:2]))
from answers import TASKS
from framework import interleaved
from run import build
from table import MODELS
from weights import images

PASSING = 20_000


@torch.no_grad()
def detector(image):
    model = build(next(row for row in MODELS if row.name == "RTMDet"), TASKS["ObjectDetection"])[2]
    logits = torch.cat([level.flatten() for level in model(image)[0]])
    shift = torch.tensor(model.test_cfg.score_thr).logit() - logits.topk(PASSING).values[-1]
    for layer in model.bbox_head.rtm_cls:
        layer.bias += shift
    return model


def main():
    from mmengine import Config

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mmdeploy", type=Path)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--work-dir", type=Path)
    args = parser.parse_args()
    cfg = Config.fromfile(
        args.mmdeploy / "configs/mmdet/detection/detection_onnxruntime_dynamic.py"
    )
    image, files = images(1, 3, (640, 640), seed=1), []
    model = detector(image)
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("network", "detector"):
            folder = (args.work_dir or Path(scratch)) / name
            cfg.codebase_config.raw_outputs = name == "network"
            if not folder.exists():
                mmrewrite.export(model, (image,), work_dir=folder, cfg=cfg, check=False)
            files.append(partial(open_onnx(folder / "end2end.onnx", {}, 1), [image.numpy()]))
        alone, whole = (1000 * each for each in interleaved(args.rounds, *files))
        count = files[1]()[1].shape[1]
    print(
        f"network {alone:.1f} ms, with {count} detections {whole:.1f} ms: +{whole / alone - 1:.1%}"
    )


if __name__ == "__main__":
    main()
