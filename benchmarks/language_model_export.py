"""CPU time and peak memory of a checked text-generation export, beside onnxruntime-genai's build.

    python benchmarks/language_model_export.py [MODEL] [--large]

Each is a whole process with its children, on one thread. Memory is the peak sum of proportional
set sizes. `--large` gives the model's layers random weights and a greater width, so that SmolLM2's
135M parameters become 1.36B. That takes 14 GB of memory and 9 GB of disk, and the peer is left out.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
WIDE = {"hidden_size": 2048, "intermediate_size": 5120}
WIDE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}


def measure(*arguments: str) -> tuple[float, int]:
    """Run Python with these arguments. Return its CPU seconds and its peak bytes."""
    before, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0
    with tempfile.TemporaryFile("w+") as log:
        output = {"stdout": log, "stderr": subprocess.STDOUT}
        process = psutil.Popen([sys.executable, *arguments], env=os.environ | QUIET, **output)
        while process.poll() is None:
            start = time.process_time()
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.1 + 10 * (time.process_time() - start))  # reading a large process is slow
        if process.returncode:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} failed:\n{log.read()[-3000:]}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak


def save_widened(model: str, folder: str) -> None:
    """Save a model like `model`, but wider and with random weights, and its tokenizer."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(model, **WIDE)
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    network.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def compare_exports(model: str, large: bool = False) -> None:
    """Print a table row for our export of the model in the folder `model`, and one for the peer."""
    peer = importlib.util.find_spec("onnxruntime_genai").submodule_search_locations[0]
    with tempfile.TemporaryDirectory() as scratch:
        if large:
            measure(__file__, "--widen", model, model := f"{scratch}/wide")
        ours = ["-m", "mmrewrite", "deploy", "onnxruntime", f"--model=hf:{model}"]
        theirs = [f"{peer}/models/builder.py", "-i", model, "-c", scratch, "-e", "cpu"]
        commands = {
            "mmrewrite, checked": [*ours, "--task=text-generation", "--work-dir"],
            "genai's builder": [*theirs, "-p", "fp32", "-o"],
        }
        print("| Export | Weights | CPU | Peak | Peak, in copies of the weights |")
        print("|---|--:|--:|--:|--:|")
        for name, command in list(commands.items())[: 1 if large else 2]:
            with tempfile.TemporaryDirectory() as folder:
                seconds, peak = measure(*command, f"{folder}/out")
                size = sum(file.stat().st_size for file in Path(folder).glob("out/*.onnx*"))
            cells = f"{size / 2**20:,.0f} MiB | {seconds:.1f} s | {peak / 2**20:,.0f} MiB"
            print(f"| {name} | {cells} | {peak / size:.1f} |", flush=True)


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--large", action="store_true", help="widen the model tenfold")
    options = parser.parse_args()
    model = options.model
    if not os.path.isdir(model):
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    compare_exports(model, options.large)


if __name__ == "__main__":
    os.environ |= QUIET
    save_widened(*sys.argv[2:]) if sys.argv[1:2] == ["--widen"] else main()
