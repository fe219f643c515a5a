import json
import shutil
import string

import numpy as np
import pytest
import torch

from mmrewrite import ConfigError, ExportError
from mmrewrite.deploy.sources import load_model
from mmrewrite.deploy.tasks import find_task
from mmrewrite.runtime import load_task

transformers = pytest.importorskip("transformers")

LETTERS = [*string.ascii_letters, *"é東.!"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS)]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,
    "max_position_embeddings": 24,
}
TEXTS = [
    "Good film!",
    "",
    "bad",
    "Café 東 🙂\x00",
    "BAD",
    "so very long. " * 30 + "End",
    "a [SEP] b",
]


def saved(folder, kind, tokenizer=(), **config):
    """Save a tiny model, and a tokenizer whose file pads and truncates in its own way."""
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    kind(kind.config_class(**{"intermediate_size": 8, **SIZES, **config})).save_pretrained(folder)
    options = {"do_lower_case": False, "model_max_length": 20, **dict(tokenizer)}
    words = transformers.BertTokenizer({word: n for n, word in enumerate(WORDS)}, **options)
    words.backend_tokenizer.enable_padding(length=9)
    words.backend_tokenizer.enable_truncation(5)
    words.save_pretrained(folder)
    return folder


def assert_classifies_as_the_pipeline(results, model, texts, **options):
    pipeline = transformers.pipeline("text-classification", str(model), device="cpu")
    for result, text in zip(results, texts, strict=True):
        expected = pipeline(text, top_k=None, truncation=True, **options)
        assert [x["label"] for x in result] == [x["label"] for x in expected]
        scores = [x["score"] for x in expected]
        assert [x["score"] for x in result] == pytest.approx(scores, abs=1e-4)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, deploy_task):
    labels = {0: "sad", 1: "glad", 2: "égal"}
    model = saved(tmp_path_factory.mktemp("bert"), "BertForSequenceClassification", id2label=labels)
    return model, deploy_task(model)


def test_texts_and_pairs_are_classified_as_by_the_pipeline(classifier, without_torch):
    model, out = classifier
    pairs = [("one two three " * 3, "four five"), ("", "six"), ("seven", "")]
    texts = [*TEXTS, *({"text": first, "text_pair": second} for first, second in pairs)]
    assert_classifies_as_the_pipeline(without_torch(out, texts), model, texts)


def test_a_text_is_a_string_a_file_or_a_row_of_an_array(classifier, tmp_path):
    task, file = load_task(classifier[1]), tmp_path / "text.txt"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_bytes("Café\r\n".encode(encoding))
        assert task(file) == task("Café") == task(np.array(["Café"]))[0]
    assert task(["Café"], top_k=1) == [task("Café")[:1]]
    assert task([]) == []
    many = task(["abc", "de"] * 400)  # more than one batch
    assert many[-2][0]["score"] == pytest.approx(task("abc")[0]["score"], abs=1e-5)
    for bad, said in ((None, "not a NoneType"), ("\udce9", "Unicode"), (tmp_path, "can't be read")):
        with pytest.raises(ConfigError, match=said):
            task(["fine", bad])


@pytest.mark.parametrize("content", [None, b"{}", b"\xff"])
def test_a_damaged_tokenizer_is_reported(classifier, tmp_path, content):
    file = shutil.copytree(classifier[1], tmp_path / "copy") / "tokenizer.json"
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(ExportError, match="missing or damaged"):
        load_task(file.parent)


@pytest.mark.parametrize(
    ("kind", "tokenizer", "config", "limit"),
    [
        ("Bert", {}, {"num_labels": 1}, 20),
        ("Bert", {"truncation_side": "left"}, {"problem_type": "multi_label_classification"}, 20),
        ("Bert", {"split_special_tokens": True}, {"problem_type": "regression"}, 20),
        ("Bert", {"model_max_length": 10**30}, {}, 24),
        ("Roberta", {"model_max_length": 10**30}, {"pad_token_id": 1}, 22),
        ("GPT2", {}, {"pad_token_id": 0}, 20),
    ],
)
def test_scores_and_truncation_follow_the_config(
    tmp_path, unexported, kind, tokenizer, config, limit
):
    model = saved(tmp_path, f"{kind}ForSequenceClassification", tokenizer, **config)
    assert_classifies_as_the_pipeline(unexported(model)(TEXTS), model, TEXTS, max_length=limit)


def test_a_model_without_its_tokenizer_is_refused(tmp_path):
    for file in saved(tmp_path, "BertForSequenceClassification").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ConfigError, match="has no tokenizer"):
        find_task(load_model(f"hf:{tmp_path}"))("text")


def saved_encoder(folder, mode="mean", *, include_prompt=True, first=(), dense=False, **options):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    steps = [
        modules.Transformer(str(saved(folder / "bert", "BertModel")), **dict(first)),
        modules.Pooling(8, mode, include_prompt=include_prompt),
        *([modules.Dense(8, 6), modules.Normalize()] if dense else []),
    ]
    card = library.SentenceTransformerModelCardData(local_files_only=True)
    encoder = library.SentenceTransformer(modules=steps, model_card_data=card, **options)
    encoder.save(str(folder / "encoder"), create_model_card=False)
    return folder / "encoder"


def encoded(model, texts, **options):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(str(model), device="cpu", **options).encode(texts)


PROMPT = {"prompts": {"query": "Q. "}, "default_prompt_name": "query"}


def test_sentences_are_embedded_as_the_repository_says(tmp_path, deploy_task, without_torch):
    model = saved_encoder(tmp_path, include_prompt=False, dense=True, **PROMPT)
    older = {"max_seq_length": 12, "do_lower_case": True}
    (model / "sentence_bert_config.json").write_text(json.dumps(older))
    vectors = without_torch(deploy_task(model, "--input=text:a film"), TEXTS)
    np.testing.assert_allclose(vectors, encoded(model, TEXTS, local_files_only=True), atol=1e-5)
    assert vectors[2] == pytest.approx(vectors[4]) and len(vectors[0]) == 6


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("cls", {"truncate_dim": 5}),
        (("max", "mean_sqrt_len_tokens"), PROMPT),
        (("lasttoken", "weightedmean"), {}),
    ],
)
def test_each_kind_of_pooling_is_followed(tmp_path, unexported, mode, options):
    model = saved_encoder(tmp_path, mode, **options)
    expected = encoded(model, TEXTS, local_files_only=True)
    np.testing.assert_allclose(unexported(model)(TEXTS), expected, atol=1e-5)


def test_a_checkpoint_replaces_the_weights_of_the_embedding(tmp_path):
    model = saved_encoder(tmp_path)
    weights = load_model(f"hf:{model}").module.state_dict()
    torch.save({name: weight * 0 for name, weight in weights.items()}, tmp_path / "zeros.pt")
    assert find_task(load_model(f"hf:{model}", tmp_path / "zeros.pt"))("film") == [0] * 8


def test_what_the_embedding_cannot_follow_is_refused(tmp_path):
    model = saved_encoder(tmp_path, first={"processing_kwargs": {"text": {"max_length": 7}}})
    with pytest.raises(ConfigError, match="processing_kwargs"):
        find_task(load_model(f"hf:{model}"))("text")
    with pytest.raises(ConfigError, match="No task is known"):
        find_task(load_model(f"hf:{tmp_path / 'bert'}"), "sentence-embedding")


def test_a_sparse_encoder_is_not_given_a_dense_pooling(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    base = saved(tmp_path / "bert", "BertForMaskedLM")
    sparse = library.SparseEncoder(str(base), local_files_only=True)
    sparse.save(str(tmp_path / "sparse"), create_model_card=False)
    with pytest.raises(ConfigError, match="SpladePooling"):
        find_task(load_model(f"hf:{tmp_path / 'sparse'}"))("text")


REVIEWS = [
    "An utterly charming little film.",
    "",
    "Ennuyeux à mourir 😴, 退屈 and far too long",
    "The plot never gets going. " * 150 + "Yet I loved it.",
]


@pytest.mark.slow
def test_pretrained_distilbert(deploy_task, without_torch):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    results = without_torch(deploy_task(name), REVIEWS)
    assert_classifies_as_the_pipeline(results, name, REVIEWS)
    assert results[0][0]["label"] == "POSITIVE"


@pytest.mark.slow
def test_pretrained_minilm(deploy_task, without_torch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = encoded(name, REVIEWS)
    np.testing.assert_allclose(without_torch(deploy_task(name), REVIEWS), expected, atol=1e-5)
