"""One sentence through Whisper-tiny's `generate` and through `SentenceTransformer.encode`.

Each application runs end to end, from the waveform or the text, in three ways: in PyTorch, under
`deployed`, and on the files of transformers' own ONNX exporter, swapped in at the same places.
The ways take turns in one process. Downloads the models, and needs espeak-ng.

    python benchmarks/pipelines.py [whisper] [minilm] [--work-dir DIR]
"""

import argparse
import contextlib
import io
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from unittest import mock

import mmrewrite  # first, as it switches off the runtime's telemetry

# isort: split
import numpy as np
import soundfile
import soxr
import torch
import transformers
from sentence_transformers import SentenceTransformer
from transformers.exporters import ExportedModel, OnnxConfig, OnnxExporter

SENTENCE = "The train leaves at eight, and we are still at home."
PEER = "transformers' ONNX"


def peer_files(folder, export):
    """Return the peer's export, which is made only if `folder` lacks it."""
    if not folder.exists():
        export(OnnxExporter(), OnnxConfig(dynamic=True)).save_pretrained(folder)
    return ExportedModel.from_pretrained(folder)


def minilm(folder):
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    texts = ["Two sentences,", "which differ in their length."]
    if not (folder / "ours").exists():
        mmrewrite.export_pipeline(
            model, lambda: (model.encode("One."), model.encode(texts)), work_dir=folder / "ours"
        )
    bert, example = model[0].auto_model, model.tokenizer(texts, padding=True, return_tensors="pt")
    peer = peer_files(
        folder / "peer", lambda tool, config: tool.export(bert, dict(example), config)
    )

    def forward(**inputs):
        return peer(**{name: inputs[name] for name in example})

    return (
        model,
        lambda: model.encode(SENTENCE),
        lambda: mock.patch.object(bert, "forward", forward),
    )


def whisper(folder):
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    wav = subprocess.check_output(["espeak-ng", "--stdout", "-s", "140", SENTENCE])
    speech = soxr.resample(*soundfile.read(io.BytesIO(wav), dtype="float32"), 16_000)

    def features(waveform):
        return processor(waveform, sampling_rate=16_000, return_tensors="pt").input_features

    def transcribe(waveform=speech):
        tokens = model.generate(features(waveform), language="en", task="transcribe")
        return processor.batch_decode(tokens, skip_special_tokens=True)

    if not (folder / "ours").exists():
        mmrewrite.export_pipeline(
            model, lambda: transcribe(speech[:24_000]), work_dir=folder / "ours"
        )
    audio, encoder = {"input_features": features(speech)}, model.get_encoder()
    given = {**audio, "language": "en", "task": "transcribe"}
    encode = peer_files(
        folder / "encoder", lambda tool, config: tool.export(encoder, audio, config)
    )
    steps = peer_files(
        folder / "peer", lambda tool, config: tool.export_for_generation(model, given, config)
    ).runners

    def forward(**inputs):
        step = steps["decode" if inputs["cache"].get_seq_length() else "prefill"]
        return step(**{name: inputs[name] for name in step.metadata.kwargs})

    @contextlib.contextmanager
    def on_peer():
        with (
            mock.patch.object(model, "forward", autospec=True, side_effect=forward),
            mock.patch.object(
                encoder,
                "forward",
                lambda input_features, **_: encode(input_features=input_features),
            ),
        ):
            yield

    return model, transcribe, on_peer


def measure(application, folder, rounds):
    """Print the median time of each way, once all are seen to give the same answer."""
    model, run, on_peer = application(folder)
    ways = {
        "PyTorch": contextlib.nullcontext,
        "deployed": lambda: mmrewrite.deployed(model, folder / "ours"),
        PEER: on_peer,
    }
    expected, seconds = run(), {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            with way():
                found = run()
                assert (
                    found == expected
                    if isinstance(found, list)
                    else np.allclose(found, expected, atol=1e-5)
                )
                end = time.perf_counter() + 2
                while (start := time.perf_counter()) < end:
                    run()
                    seconds[name].append(time.perf_counter() - start)
    times = {name: 1000 * statistics.median(each) for name, each in seconds.items()}
    print(f"{application.__name__}:", ", ".join(f"{n} {ms:.1f} ms" for n, ms in times.items()))
    for name in ("PyTorch", PEER):
        print(f"  deployed is {times[name] / times['deployed']:.2f} times as fast as {name}")


if __name__ == "__main__":
    applications = {each.__name__: each for each in (whisper, minilm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(applications))
    parser.add_argument("--work-dir", type=Path, help="keeps the exports for the next run")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"{torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names:
            measure(applications[name], (options.work_dir or Path(scratch)) / name, options.rounds)
