"""Latency in ONNX Runtime of mmrewrite's float files, against two peers.

    python benchmarks/graph_latency.py [MODEL ...] [--rounds 30] [--layers N] [--each-rule]

The peers are `torch.onnx.export`, and its file after `onnxruntime.transformers.optimizer`. All have
dynamic axes and run a batch of one at one thread, in turns. A ratio is the median, over the rounds,
of our CPU time to the peer's in the same round. The weights are random. With --each-rule,
our file without one of its graph rules is a further peer.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import mmrewrite  # first, as it switches ONNX Runtime's telemetry off

# isort: split
import numpy as np
import onnxruntime
import torch
from onnxruntime.transformers import optimizer


def resnet50(layers):
    import torchvision

    return torchvision.models.resnet50(), {"x": torch.randn(2, 3, 224, 224)}, None


def vit(layers):
    import transformers

    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(num_hidden_layers=layers or 12)
    )
    return model, {"pixel_values": torch.randn(2, 3, 224, 224)}, "vit"


def distilbert(layers):
    import transformers

    tokens = torch.randint(1000, (2, 128))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    return (
        transformers.DistilBertModel(transformers.DistilBertConfig(n_layers=layers or 6)),
        inputs,
        "bert",
    )


def gpt2(layers):
    import transformers

    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=layers or 12, use_cache=False))
    return model, {"input_ids": torch.randint(1000, (2, 128))}, None  # the optimizer fails on it


MODELS = {make.__name__: make for make in (resnet50, vit, distilbert, gpt2)}


def build(name, folder, layers, each_rule):
    model, inputs, family = MODELS[name](layers)
    model.eval()
    axes = {
        key: {0: "batch"} if tensor.is_floating_point() else {0: "batch", 1: "tokens"}
        for key, tensor in inputs.items()
    }

    def export(*disable):
        options = {"dynamic_axes": axes, "cfg": {"rewrite_config": {"disable": disable}}}
        work_dir = folder / "-".join(("ours", *disable))
        return mmrewrite.export(model, (), inputs, work_dir=work_dir, check=False, **options)

    result = export()
    rules = result.report.rules.items()
    fired = [key for key, record in rules if record.calls and record.rule.registry.kind == "graph"]
    files = {"mmrewrite": result.files[0], "stock": folder / "stock.onnx"}
    files.update({f"without {rule}": export(rule).files[0] for rule in fired if each_rule})
    shapes = {key: dict.fromkeys(each, torch.export.Dim.DYNAMIC) for key, each in axes.items()}
    torch.onnx.export(
        model, (), files["stock"], kwargs=inputs, dynamic_shapes=shapes, verbose=False
    )
    if family:
        files["optimizer"] = folder / "optimized.onnx"
        optimized = optimizer.optimize_model(str(files["stock"]), family, 12, 768)
        optimized.save_model_to_file(str(files["optimizer"]))
    return files, {key: tensor[:1].numpy() for key, tensor in inputs.items()}, fired


def race(files, feed, rounds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    sessions = {
        key: onnxruntime.InferenceSession(str(path), options) for key, path in files.items()
    }
    outputs = {key: session.run(None, feed)[0] for key, session in sessions.items()}
    scale = np.abs(outputs["stock"]).max()
    np.testing.assert_allclose(outputs["mmrewrite"], outputs["stock"], atol=1e-4 * scale)
    seconds, order = {key: [] for key in sessions}, list(sessions)
    for _ in range(rounds):
        order.append(order.pop(0))
        for key in order:
            start = time.process_time()
            sessions[key].run(None, feed)
            seconds[key].append(time.process_time() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--layers", type=int, help="of a transformer, for a quicker run")
    parser.add_argument("--each-rule", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.models or ["resnet50", "vit", "distilbert"]:
        with tempfile.TemporaryDirectory() as folder:
            files, feed, fired = build(name, Path(folder), args.layers, args.each_rule)
            seconds = race(files, feed, args.rounds)
        ours = seconds.pop("mmrewrite")
        print(f"{name}: {statistics.median(ours) * 1000:.0f} ms, with {fired or 'no rules'}")
        for peer, theirs in seconds.items():
            low, middle, high = statistics.quantiles(
                a / b for a, b in zip(ours, theirs, strict=True)
            )
            print(f"  ours / {peer}: {middle:.3f} (quartiles {low:.3f} to {high:.3f})", flush=True)


if __name__ == "__main__":
    main()
