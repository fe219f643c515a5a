"""Export a small model, run the file, and see a wrong rule caught and named. Needs no network."""

import torch
from torch import nn

import mmrewrite

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()
example = (torch.randn(1, 3, 32, 32),)

print("Exporting to ONNX Runtime, with any batch size ...")
mmrewrite.export(model, example, work_dir="out/demo", dynamic_axes=[{0: "batch"}])
images = torch.randn(5, 3, 32, 32)
difference = (mmrewrite.load("out/demo")(images) - model(images)).abs().max()
print(f"On a batch of 5, the file differs from PyTorch by at most {difference:.1e}.")
print("The report is out/demo/report.html.\n")


@mmrewrite.FUNCTION_REWRITERS.register_rewriter("torch.nn.functional.gelu")
def gelu_as_relu(rewriter, x, approximate="none"):
    return x.relu()


print("Exporting again, with a rule that is wrong ...")
try:
    mmrewrite.export(model, example, work_dir="out/demo")
except mmrewrite.MismatchError as error:
    print(error)
