"""A deployed image task against its library: the same answer, and the time that it takes.

    python benchmarks/image_tasks.py SPEC [--work-dir DIR]

DIR is deployed first, unless it holds a task. The inputs are a photo of scikit-learn's, as it is,
as a portrait, and enlarged to 12 megapixels. Both sides start from the decoded image, and take
turns. A time is the least CPU time of five calls, at one thread.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

from mmrewrite import load_task
from mmrewrite.cli.main import main as command
from mmrewrite.deploy.sources import load_model
from mmrewrite.deploy.tasks import find_task


def ratio(ours, theirs):
    times = [[], []]
    for _ in range(5):
        for side, call in zip(times, (ours, theirs), strict=True):
            start = time.process_time()
            call()
            side.append(time.process_time() - start)
    return f"{1000 * min(times[0]):.0f} ms, {min(times[0]) / min(times[1]):.2f}"


@torch.no_grad()
def compare(spec, folder):
    library, task = find_task(load_model(spec)), load_task(folder, threads=1)
    photo = Image.fromarray(load_sample_image("china.jpg"))
    print("| Image | Input's error | Answer's difference | Preprocessing, ratio | Whole, ratio |")
    print("|---|--:|--:|--:|--:|")
    for image in (photo, photo.crop((100, 0, 300, 427)), photo.resize((4000, 3000))):
        pixels = np.array(image)
        step, transform = (
            partial(task.parts["preprocess"], pixels),
            partial(library.transform, image),
        )
        first = np.asarray(next(iter(step().values())))[0]
        cells = [
            f"{image.width} x {image.height}",
            f"{np.abs(first - transform().numpy()).max():.0e}",
            f"{task.difference(library(pixels), task(pixels)):.0e}",
            ratio(step, transform),
            ratio(partial(task, pixels), partial(library, pixels)),
        ]
        print(f"| {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("spec")
    parser.add_argument("--work-dir", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.work_dir or Path(scratch)
        deploy = ["deploy", "onnxruntime", f"--model={options.spec}", f"--work-dir={folder}"]
        if not (folder / "task.json").exists() and (status := command([*deploy, "--task=auto"])):
            raise SystemExit(status)
        compare(options.spec, folder)


if __name__ == "__main__":
    main()
