"""A language model beside onnxruntime-genai's build of it: speed, size, error and export time.

    python benchmarks/language_models.py [MODEL] [--precisions fp32 ...] [--keep FOLDER]

Everything runs on one thread. Times are CPU seconds, of the whole process for a build. The loops
take turns at every token, and each figure is a median. Each file is opened twice, in mirrored
order, as its place in memory moves its speed. KL is measured on the files, from PyTorch's float
model, on text of another kind than the calibration's. A build in `--keep` is used again.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ |= {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
}

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import torch
import transformers
from framework import interleaved
from huggingface_hub import snapshot_download
from texts import calibration_texts, evaluation_texts

from mmrewrite.runtime import load_task

CONTEXTS, STEPS, PREFILLS = (32, 1000), 40, 1
# For each row: our precision, and the peer's options. An int4 file gets the size of the peer's.
ROWS = {
    "fp32": ("fp32", ["-p", "fp32"]),
    "int8_weights": ("int8_weights", ["-p", "int8"]),
    "int4": ("int4", ["-p", "int4", "--extra_options", "algo_config=k_quant_mixed"]),
    "smallest": ("int4", ["-p", "int4"]),
}


def build(command: list[str], folder: Path) -> float:
    """Run a command that fills `folder`, unless it has. Return its CPU seconds."""
    record = folder.with_suffix(".seconds")
    if not record.exists():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{folder.name} could not be built:\n{done.stderr[-3000:]}")
        record.write_text(str(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    return float(record.read_text())


def build_both(model: str, row: str, keep: Path) -> dict[Path, float]:
    """Return our folder and the peer's, each with the seconds that it took."""
    (precision, options), ours, theirs = ROWS[row], keep / row, keep / f"genai-{row}"
    builder = str(Path(genai.__file__).parent / "models" / "builder.py")
    places = ["-i", model, "-o", str(theirs), "-c", str(keep / "cache"), "-e", "cpu"]
    seconds = build([builder, *places, *options], theirs)
    config: dict = {"backend_config": {"type": "onnxruntime", "precision": precision}}
    if precision == "int4":
        (text := keep / "calibration.txt").write_text("\n".join(calibration_texts()), "utf-8")
        config["calib_config"] = {"data": str(text), "max_megabytes": size_of(theirs) / 1e6}
        config["calib_config"] |= {"max_error": 1.0} if row == "smallest" else {}
    (file := keep / f"{row}.json").write_text(json.dumps(config))
    command = ["-m", "mmrewrite", "deploy", str(file), f"--model=hf:{model}", f"--work-dir={ours}"]
    return {ours: build([*command, "--task=text-generation"], ours), theirs: seconds}


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.onnx*"))


def divergence(folder: Path, expected: list[tuple[np.ndarray, torch.Tensor]]) -> float:
    """The mean KL divergence of a file's next-token distributions from the float model's."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(next(folder.glob("*.onnx"))), options)
    terms = []
    for ids, wanted in expected:
        given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        given["position_ids"] = np.arange(ids.size)[None]
        feeds = {}
        for each in session.get_inputs():
            heads, width = each.shape[1], each.shape[-1]
            if each.name in given:
                feeds[each.name] = given[each.name]
            else:
                width = width if isinstance(width, int) else head_size(folder)
                feeds[each.name] = np.zeros((1, heads, 0, width), np.float32)
        found = torch.tensor(session.run(["logits"], feeds)[0][0]).log_softmax(-1)
        terms.append((wanted.exp() * (wanted - found)).sum(-1))
    return torch.cat(terms).mean().item()


def head_size(folder: Path) -> int:
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]


def our_loop(folder: Path):
    """Return `start(tokens)`, which reads a prompt and returns a function that adds one token."""
    task = load_task(folder, threads=1)

    def start(tokens: list[int]):
        row = task._start("a", {})
        row.tokens, row.start, row.longest = list(tokens), len(tokens), len(tokens) + STEPS + 4
        row.stop_tokens = ()
        next(steps := task._decode([row]))
        return functools.partial(next, steps)

    return start


def their_loop(folder: Path):
    config = genai.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": 1}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = genai.Model(config)

    def start(tokens: list[int]):
        options, length = genai.GeneratorParams(model), len(tokens) + STEPS + 4
        options.set_search_options(max_length=length, min_length=length, do_sample=False)
        generator = genai.Generator(model, options)
        generator.append_tokens(tokens)
        generator.generate_next_token()
        return generator.generate_next_token

    return start


def mirrored(rounds: int, work: list) -> list[float]:
    """The mean time of each piece of work in the first half and its mirror image in the second."""
    times = np.array(interleaved(rounds, *work))
    return list((times + times[::-1])[: len(work) // 2] / 2)


def compare(model: str, row: str, keep: Path, tokens: list[int], expected: list) -> None:
    (ours, our_seconds), (theirs, their_seconds) = build_both(model, row, keep).items()
    openers = [(our_loop, ours), (their_loop, ours), (their_loop, theirs)]
    loops = [loop(folder) for loop, folder in (*openers, *openers[::-1])]
    cells: list[list[str]] = [[], [], []]
    for context in CONTEXTS:
        times = mirrored(STEPS, [start(tokens[:context]) for start in loops])
        for cell, seconds in zip(cells, times, strict=True):
            cell.append(f"{1 / seconds:.1f} ({times[-1] / seconds:.2f})")
    prompt = tokens[: CONTEXTS[-1]]
    times = mirrored(PREFILLS, [functools.partial(start, prompt) for start in loops])
    for cell, seconds in zip(cells, times, strict=True):
        cell.append(f"{seconds:.2f} s ({seconds / times[-1]:.2f})")
    for cell, folder, seconds in ((cells[0], ours, our_seconds), (cells[2], theirs, their_seconds)):
        cell += [f"{size_of(folder) / 2**20:.1f}", f"{abs(divergence(folder, expected)):.4f}"]
        cell.append(f"{seconds:.0f} s ({seconds / their_seconds:.1f})")
    cells[1] += [""] * 3
    for name, cell in zip(("ours", "ours, in genai's loop", "genai"), cells, strict=True):
        print(f"| {row} | {name} | {' | '.join(cell)} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precisions", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--keep", type=Path, help="a folder for the builds")
    options = parser.parse_args()
    genai.disable_telemetry_events()
    model = options.model
    if not os.path.isdir(model):
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in evaluation_texts()]
    expected = [(ids.numpy(), network(ids).logits[0].log_softmax(-1)) for ids in texts]
    del network
    contexts = " | ".join(f"Tokens a second at {context:,}" for context in CONTEXTS)
    print(f"| Precision | File | {contexts} | Prefill of {CONTEXTS[-1]:,} | MiB | KL | Build |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        (keep := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for row in options.precisions:
            compare(model, row, keep.resolve(), torch.cat(texts, 1)[0].tolist(), expected)


if __name__ == "__main__":
    main()
