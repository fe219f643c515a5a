"""Speech recognition with Whisper: a spectrogram, an encoder, and a decoder with a cache."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mmrewrite import Axis
from mmrewrite.libraries.transformers.speech_tasks import SpeechTask, syllable
from mmrewrite.libraries.transformers.text_tasks import tokenizer_file
from mmrewrite.plugins import Example, TaskPart, import_library, summarize

Cache = list[dict[str, Tensor]]  # "key" and "value" for each layer: beams x heads x length x size

# Keys of a generation config. The deployment is given the first kind, and the second shapes the
# prompt or has no effect on the text. Any other key must have its default value.
_STORED = (
    *("eos_token_id", "no_timestamps_token_id", "max_initial_timestamp_index", "suppress_tokens"),
    *("begin_suppress_tokens", "max_length", "max_new_tokens", "num_beams", "length_penalty"),
    "early_stopping",
)
_HARMLESS = (
    *("decoder_start_token_id", "forced_decoder_ids", "language", "task", "lang_to_id"),
    *("task_to_id", "is_multilingual", "return_timestamps", "bos_token_id", "pad_token_id"),
    *("prev_sot_token_id", "alignment_heads", "use_cache", "cache_implementation"),
    *("do_sample", "temperature", "top_k", "top_p"),  # Whisper samples only if the call says so
    *("transformers_version", "_from_model_config", "input_features", "attention_mask"),
)


class _FirstStep(Exception):
    """Ends a `generate` that was started only to see its prompt."""


class WhisperRecognition(SpeechTask):
    @cached_property
    def settings(self) -> Mapping[str, Any]:
        self.require(self.extractor, "WhisperFeatureExtractor")
        if self.extractor.dither:
            self.refuse("its feature extractor adds random dither")
        self.files()  # refuse a tokenizer before the export's slow work
        prompt, generation = self._observe({})
        stored = self._stored(generation)
        languages = {x.strip("<|>"): n for x, n in generation.get("lang_to_id", {}).items()}
        with_language: list[int | None] = []
        if languages and generation.get("is_multilingual", True):
            with_language = self._observe({"language": next(iter(generation["lang_to_id"]))})[0]
            with_language[1] = None
        whisper = {
            "window": self.extractor.nb_max_frames,
            "prompt": prompt,
            "prompt_with_language": with_language,
            "languages": languages if with_language or None in prompt else {},
            "special_tokens": sorted(self.tokenizer.all_special_ids),
            "max_target_positions": self.module.config.max_target_positions,
            **stored,
        }
        return {"sample_rate": self.extractor.sampling_rate, "min_samples": 1, "whisper": whisper}

    def files(self) -> Mapping[str, bytes]:
        return tokenizer_file(self.tokenizer)

    def examples(self) -> Sequence[np.ndarray]:
        short = syllable(self.extractor.sampling_rate)
        if self.settings["whisper"]["no_timestamps_token_id"] is None:
            return [short]
        return [short, np.concatenate([short, np.zeros(self.extractor.n_samples), short])]

    def parts(self, example: np.ndarray) -> Mapping[str, TaskPart]:
        config, window = self.module.config, self.extractor.n_samples
        spectrogram, encoder = _LogMel(self.extractor), _Encoder(self.module).eval()
        decoder, waveform = _Decoder(self.module).eval(), torch.tensor(example[:window])
        features = spectrogram(waveform)["features"]
        cross = encoder(features)["cross"]
        past = [{name: x[:, :, :0].repeat(2, 1, 1, 1) for name, x in y.items()} for y in cross]
        tokens = torch.tensor([config.decoder_start_token_id] * 2)
        for _ in range(3):
            outputs = decoder(tokens, past, cross)
            tokens, past = outputs["logits"][0].topk(2).indices, outputs["present"]
        cached = {0: "beams", 2: Axis("length", 0, config.max_target_positions - 1)}
        axes = {f"past.{n}.{name}": cached for n, layer in enumerate(past) for name in layer}
        longer = waveform.repeat(window // len(waveform) + 2)
        return {
            "preprocess": TaskPart(
                spectrogram,
                Example((waveform,), dynamic_axes={"waveform": {0: "samples"}}),
                check_inputs=[Example((longer[:size],)) for size in (window, window + 1, None)],
            ),
            "encoder": TaskPart(encoder, Example((features,)), "network"),
            "decoder": TaskPart(
                decoder,
                Example((tokens, past, cross), dynamic_axes={"tokens": {0: "beams"}, **axes}),
                "network",
                value_ranges={"tokens": (0, config.vocab_size - 1)},
            ),
        }

    def answer(
        self, waveform: np.ndarray, language: str | None = None, num_beams: int | None = None
    ) -> dict[str, str]:
        is_long = len(waveform) // self.extractor.hop_length > self.extractor.nb_max_frames
        options = {"language": language, "num_beams": num_beams, "return_timestamps": is_long}
        return self.transcribe(self.module, waveform, **{k: x for k, x in options.items() if x})

    def _observe(self, options: Mapping[str, str]) -> tuple[list[int | None], dict[str, Any]]:
        """Start the pipeline, and return the prompt and the generation config that it uses.

        None stands for a detected language. The pipeline has defaults of its own, such as 5 beams.
        """
        model, detected = copy.copy(self.module), []
        seen: dict[str, Any] = {}

        def detect_language(generation_config: Any, **_: Any) -> Tensor:
            detected.append(min(generation_config.lang_to_id.values()))
            return torch.tensor(detected)

        def stop(tokens: Tensor, scores: Tensor) -> NoReturn:
            raise _FirstStep(*tokens[0].tolist())

        def generate(**keywords: Any) -> None:
            for config in (model.generation_config, keywords.get("generation_config")):
                seen.update(config.to_diff_dict() if config else {})
            seen.update({key: x for key, x in keywords.items() if key != "generation_config"})
            type(model).generate(model, logits_processor=[stop], **keywords)

        model.detect_language, model.generate = detect_language, generate
        try:
            self.transcribe(model, np.zeros(self.extractor.n_fft, np.float32), **options)
        except _FirstStep as step:
            return [None if detected and n == 1 else x for n, x in enumerate(step.args)], seen
        except Exception as error:
            self.refuse(f"transformers' own pipeline fails on it ({summarize(error, 400)})")
        self.refuse("its generation config allows no tokens")

    def _stored(self, generation: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self.module.generation_config._get_default_generation_params()
        given = {key: value for key, value in generation.items() if value is not None}
        for key in sorted(given.keys() - {*_STORED, *_HARMLESS}):
            if given[key] is not False and given[key] != defaults.get(key):
                self.refuse(f"its generation config sets {key}, which the task doesn't follow")
        stored = {key: given.get(key, defaults.get(key)) for key in _STORED}
        ends = np.ravel(stored["eos_token_id"]).tolist()
        if len(ends) != 1 or ends[0] is None:
            self.refuse("its generation config doesn't have exactly one eos_token_id")
        size = self.module.config.vocab_size
        for key in ("suppress_tokens", "begin_suppress_tokens"):
            stored[key] = [token for token in stored[key] or () if 0 <= token < size]
        return stored | {"eos_token_id": ends[0]}


class _LogMel(nn.Module):
    """Whisper's spectrogram of a waveform, which is first padded to the encoder's window.

    The Fourier transform is a convolution, which every backend has.
    """

    def __init__(self, extractor: Any):
        super().__init__()
        self.size, self.hop = extractor.n_fft, extractor.hop_length
        self.window = extractor.n_samples
        waves = torch.fft.rfft(torch.hann_window(self.size, dtype=torch.float64).diag()).T
        self.waves = nn.Buffer(torch.cat([waves.real, waves.imag])[:, None].float().contiguous())
        self.filters = nn.Buffer(torch.tensor(extractor.mel_filters.T).float().contiguous())

    def forward(self, waveform: Tensor) -> dict[str, Tensor]:
        padded = functional.pad(waveform, (0, torch.sym_max(self.window - waveform.shape[0], 0)))
        centred = functional.pad(padded[None, None], (self.size // 2,) * 2, "reflect")
        squares = functional.conv1d(centred, self.waves, stride=self.hop)[..., :-1].square()
        real, imaginary = squares.chunk(2, 1)
        level = (self.filters @ (real + imaginary)).clamp(min=1e-10).log10()
        return {"features": (torch.maximum(level, level.max() - 8) + 4) / 4}


class _Encoder(nn.Module):
    """Gives the keys and values that each layer of the decoder attends to, once for a window."""

    def __init__(self, model: Any):
        super().__init__()
        attentions = [layer.encoder_attn for layer in model.get_decoder().layers]
        self.encoder, self.heads = model.get_encoder(), model.config.decoder_attention_heads
        self.projections = nn.ModuleList(
            nn.ModuleDict({"key": each.k_proj, "value": each.v_proj}) for each in attentions
        )

    def forward(self, features: Tensor) -> dict[str, Cache]:
        states = self.encoder(features)[0]
        layers: Any = self.projections
        cross = [{name: self._split(f(states)) for name, f in layer.items()} for layer in layers]
        return {"cross": cross}

    def _split(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.heads, -1)).transpose(1, 2).contiguous()


class _Decoder(nn.Module):
    """Takes one token for each beam. All beams share the one batch row of `cross`."""

    def __init__(self, model: Any):
        super().__init__()
        self.decoder, self.head = model.get_decoder(), model.get_output_embeddings()

    def forward(self, tokens: Tensor, past: Cache, cross: Cache) -> dict[str, Tensor | Cache]:
        transformers = import_library("transformers")
        own, heard = (
            transformers.DynamicCache([(layer["key"], layer["value"]) for layer in cache])
            for cache in (past, cross)
        )
        # The encoder's states must be given, and are not read as the cache has their keys.
        arguments = (None, cross[0]["key"], transformers.EncoderDecoderCache(own, heard))
        states = self.decoder(tokens[:, None], *arguments, use_cache=True)[0]
        present = [{"key": layer.keys, "value": layer.values} for layer in own.layers]
        return {"logits": self.head(states[:, 0]), "present": present}
