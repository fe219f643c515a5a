"""Which of the text and speech tasks a model fits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mmrewrite.libraries.transformers.sentence_embedding import SentenceEmbedding, embedding_modules
from mmrewrite.libraries.transformers.speech_tasks import CtcRecognition
from mmrewrite.libraries.transformers.text_generation import (
    TextGeneration,
    is_causal_language_model,
)
from mmrewrite.libraries.transformers.text_tasks import TextClassification
from mmrewrite.libraries.transformers.whisper import WhisperRecognition
from mmrewrite.plugins import SourcedTask


def language_tasks(module: Any, name: str, trust_code: bool) -> list[SourcedTask]:
    """Return the tasks that the model's head or its repository calls for, best first."""
    classes, takes = [kind.__name__ for kind in type(module).__mro__], module.main_input_name

    def has_head(suffix: str) -> bool:
        return any(each.endswith(suffix) for each in classes)

    fits: dict[Callable[[Any, str, bool], SourcedTask], bool] = {
        TextClassification: takes == "input_ids" and has_head("ForSequenceClassification"),
        SentenceEmbedding: takes == "input_ids" and len(embedding_modules(name)) > 1,
        TextGeneration: takes == "input_ids" and is_causal_language_model(module),
        WhisperRecognition: has_head("WhisperForConditionalGeneration"),
        CtcRecognition: takes == "input_values" and has_head("ForCTC"),
    }
    return [kind(module, name, trust_code) for kind, does_fit in fits.items() if does_fit]
