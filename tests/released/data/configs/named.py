_base_ = ["onnxruntime"]

onnx_config = dict(
    opset_version=18,
    save_file="net.onnx",
    input_names=["input"],
    output_names=["scores", "maps"],
    dynamic_axes={"input": {0: "batch", 2: dict(name="height", min=4, max=16, multiple_of=2)}},
)
rewrite_config = dict(disable=["fuse_*"], strict=True)
labels = ["cat", "dog", "bird"]
