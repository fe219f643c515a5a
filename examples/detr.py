"""Export DETR with its post-processing, and find the same boxes in a photograph at two sizes.

    python examples/detr.py [PHOTOGRAPH] [--work-dir DIR]

It needs transformers and timm, and matplotlib for the default photograph. The first run downloads
facebook/detr-resnet-50.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import mmrewrite

NAME = "facebook/detr-resnet-50"


class Detector(torch.nn.Module):
    """The model followed by the processor's own post-processing, both as they are."""

    def __init__(self, model, processor):
        super().__init__()
        self.model, self.processor = model, processor

    def forward(self, pixel_values, photo_size):
        outputs = self.model(pixel_values=pixel_values)
        return self.processor.post_process_object_detection(outputs, 0.9, photo_size)[0]


def inputs_for(processor, photo, shorter_side):
    size = {"shortest_edge": shorter_side, "longest_edge": 1333}
    pixels = processor(photo, size=size, return_tensors="pt")["pixel_values"]
    return pixels, torch.tensor([[photo.height, photo.width]])


def sample_photograph():
    import matplotlib

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/detr"))
    options = parser.parse_args()

    photo = Image.open(options.photograph or sample_photograph()).convert("RGB")
    processor = AutoImageProcessor.from_pretrained(NAME)
    model = AutoModelForObjectDetection.from_pretrained(NAME)
    detector = Detector(model, processor).eval()

    example = inputs_for(processor, photo, 256)
    axes = [{2: "height", 3: "width"}, None]
    print(mmrewrite.export(detector, example, work_dir=options.work_dir, dynamic_axes=axes).report)
    deployed = mmrewrite.load(options.work_dir)

    trials = {f"photograph at {side}": (photo, side) for side in (400, 800)}
    trials["blank image"] = Image.new("RGB", (320, 240), "gray"), 240
    for title, (image, side) in trials.items():
        inputs = inputs_for(processor, image, side)
        with torch.no_grad():
            expected, found = detector(*inputs), deployed(*inputs)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-2)
        print(f"{title}: {len(found['boxes'])} objects, the same as in PyTorch")
        for score, label, box in zip(found["scores"], found["labels"], found["boxes"], strict=True):
            print(f"  {model.config.id2label[int(label)]:10} {score:.3f}  {box.int().tolist()}")


if __name__ == "__main__":
    main()
