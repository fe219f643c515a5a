"""Export a model that PyTorch's own exporter gets wrong without a word. Needs no network."""

import logging
import warnings
from pathlib import Path

import mmrewrite  # first, as it switches ONNX Runtime's telemetry off

# isort: split
import onnxruntime
import torch
from torch import nn

logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
torch.manual_seed(0)

# Like AlexNet and VGG, it pools to a fixed grid so that it takes images of any size.
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(6), nn.Flatten(), nn.Linear(288, 10)
).eval()
example = (torch.randn(1, 3, 32, 32),)
images = [torch.randn(1, 3, *size) for size in ((32, 32), (34, 36), (36, 33))]


def compare(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for image in images:
        (actual,) = session.run(None, {session.get_inputs()[0].name: image.numpy()})
        expected = model(image).detach().numpy()
        error = abs(actual - expected).max() / abs(expected).max()
        size = "x".join(map(str, image.shape[2:]))
        print(f"  at {size}, off by {error:6.1%}  {'right' if error < 1e-4 else 'WRONG'}")


print("torch.onnx.export, with any height and width, reports no error:")
Path("out").mkdir(exist_ok=True)
shapes = [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)]
torch.onnx.export(model, example, "out/stock.onnx", dynamic_shapes=shapes, verbose=False)
compare("out/stock.onnx")

print("\nmmrewrite.export, on the same model:")
mmrewrite.export(model, example, work_dir="out/demo", dynamic_axes=[{2: "height", 3: "width"}])
compare("out/demo/end2end.onnx")
print("  The report is out/demo/report.html.")


@mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.nn.functional.gelu")
def gelu_as_relu(rewriter, x, approximate="none"):
    return x.relu()


print("\nmmrewrite.export, with a rule that is wrong:")
try:
    mmrewrite.export(model, example, work_dir="out/demo")
except mmrewrite.MismatchError as error:
    print(error)
