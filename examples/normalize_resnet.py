"""Put normalisation into torchvision's ResNet, so that the file takes raw pixels.

    python examples/normalize_resnet.py WORK_DIR

The weights are random, so that nothing is downloaded. Pass `weights="DEFAULT"` for the real ones.
"""

import sys

import torch
import torchvision

import mmrewrite
from mmrewrite.graph import trace_module

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def normalize(pixels):
    return (pixels.permute(0, 3, 1, 2) / 255 - MEAN) / STD


def main(work_dir):
    model = torchvision.models.resnet18(weights=None).eval()
    pixels = torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8)

    traced = trace_module(model, normalize(pixels))
    graph = traced.graph
    image = graph.add_input(pixels, "pixels")
    graph.replace_node({graph.inputs[0]: graph.insert_function(normalize, image)})
    graph.reset_inputs(image)
    graph.compile()
    print(graph)

    mmrewrite.export(traced, (pixels,), work_dir=work_dir, dynamic_axes=[{0: "batch"}])
    logits = mmrewrite.load(work_dir)(pixels[:1])
    torch.testing.assert_close(logits, model(normalize(pixels[:1])), atol=1e-4, rtol=1e-4)
    print(f"{work_dir} takes uint8 pixels, and agrees with the original on normalised ones.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "work_dirs/normalize_resnet")
