import json
import shutil

import onnx
import pytest
import torch

import mmrewrite
from mmrewrite import ConfigError, ExportError
from mmrewrite.cli.main import main
from mmrewrite.core.telemetry import disable_telemetry
from mmrewrite.runtime import load_task
from mmrewrite.runtime.sessions.onnxruntime import OnnxSession

transformers = pytest.importorskip("transformers")

CONTEXT, END = 96, 256
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == "system" %}{{ raise_exception("No system role") }}{% endif %}
{% generation %}{{ message.role[0] }}:{{ message.content | tojson }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}a:{% endif %}"""
SIZES = {
    "vocab_size": 258,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.5,
    "eos_token_id": END,
    "bos_token_id": END + 1,
    "pad_token_id": END,
}
PROMPTS = ["Once upon a time", "é", "東京 🙂 and a prompt that is longer than the others", "No"]
CHAT = [{"role": "user", "content": "<é>"}]


def saved(folder, kind, template=None, **config):
    """Save a tiny model with a tokenizer of bytes, so that a character may take several tokens."""
    from tokenizers.pre_tokenizers import ByteLevel

    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    kind(kind.config_class(**{**SIZES, **config})).save_pretrained(folder)
    vocabulary = {x: n for n, x in enumerate([*sorted(ByteLevel.alphabet()), "</s>", "<s>"])}
    special = {"eos_token": "</s>", "unk_token": "</s>", "bos_token": "<s>"}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [], **special)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


def generated(folder, prompts, count, **options):
    """transformers' greedy result for each prompt alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, results = transformers.AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids = tokenizer(prompt, return_tensors="pt")
        else:
            ids = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_tensors="pt"
            )
        whole = model.generate(**ids, max_new_tokens=count, do_sample=False, **options)
        tokens = whole[0, ids.input_ids.shape[1] :].tolist()
        results.append({"text": tokenizer.decode(tokens, True), "tokens": tokens})
    return results


def in_genai(out, prompts, count):
    """The new tokens that onnxruntime-genai's own loop gives."""
    disable_telemetry()
    genai = pytest.importorskip("onnxruntime_genai")
    genai.disable_telemetry_events()
    model = genai.Model(str(out))
    ids, options = genai.Tokenizer(model).encode_batch(prompts), genai.GeneratorParams(model)
    options.set_search_options(max_length=ids.shape()[1] + count, batch_size=len(prompts))
    generator = genai.Generator(model, options)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[ids.shape()[1] :].tolist() for row in range(len(prompts))]


def fused_layers(out):
    nodes = onnx.load(out / "end2end.onnx", load_external_data=False).graph.node
    return sum(node.op_type == "GroupQueryAttention" for node in nodes)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory, deploy_task):
    folder = tmp_path_factory.mktemp("mistral")
    model = saved(folder, "MistralForCausalLM", TEMPLATE, sliding_window=6)
    return model, deploy_task(model)


def test_a_padded_batch_gives_the_greedy_tokens_without_torch(mistral, without_torch, tmp_path):
    model, out = mistral
    copy = shutil.copytree(out, tmp_path / "copy")
    task = json.loads((copy / "task.json").read_text())
    task["settings"]["max_new_tokens"] = 30
    (copy / "task.json").write_text(json.dumps(task))
    assert without_torch(copy, [*PROMPTS, CHAT]) == generated(model, [*PROMPTS, CHAT], 30)


def test_attention_is_fused_and_the_cache_is_never_copied(mistral, monkeypatch):
    monkeypatch.delattr(OnnxSession, "__call__")
    assert fused_layers(mistral[1]) == 2
    assert [load_task(mistral[1])("No", max_new_tokens=9)] == generated(mistral[0], ["No"], 9)


def test_a_long_prompt_is_read_in_pieces(mistral, monkeypatch):
    monkeypatch.setattr("mmrewrite.runtime.tasks.generation.decoding.TOKENS_AT_ONCE", 20)
    assert load_task(mistral[1])(PROMPTS, max_new_tokens=5) == generated(mistral[0], PROMPTS, 5)


def test_a_stream_yields_whole_characters_of_the_same_text(mistral):
    task = load_task(mistral[1])
    streams = [task.stream(prompt, max_new_tokens=30) for prompt in PROMPTS]
    firsts = [next(stream) for stream in streams]  # each has a cache of its own
    for first, stream, result in zip(
        firsts, streams, generated(mistral[0], PROMPTS, 30), strict=True
    ):
        pieces = [first, *stream]
        assert len(pieces) > 1 and "".join(pieces) == result["text"]


def test_it_ends_at_a_stop_token_and_at_the_end_of_the_context(mistral, tmp_path):
    model, copy = mistral[0], shutil.copytree(mistral[1], tmp_path / "copy")
    long = "ab" * (CONTEXT // 2 - 2)
    assert load_task(copy)([long, "No"], max_new_tokens=9) == [
        *generated(model, [long], 4),
        *generated(model, ["No"], 9),
    ]
    tokens = generated(model, ["No"], 4)[0]["tokens"]
    task = json.loads((copy / "task.json").read_text())
    task["settings"]["stop_tokens"] = [END, tokens[-1]]
    (copy / "task.json").write_text(json.dumps(task))
    expected = {"tokens": tokens, "text": generated(model, ["No"], 3)[0]["text"]}
    assert load_task(copy)(["No", "Yes"], max_new_tokens=20)[0] == expected


def test_sampling_follows_the_seed_and_the_penalty_is_the_librarys(mistral):
    task = load_task(mistral[1])
    first, again, other = (
        task("No", temperature=3.0, top_p=0.95, seed=seed, max_new_tokens=20) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert task("No", temperature=3.0, top_k=1, max_new_tokens=9) == task("No", max_new_tokens=9)
    expected = generated(mistral[0], PROMPTS, 30, repetition_penalty=1.8)
    assert task(PROMPTS, repetition_penalty=1.8, max_new_tokens=30) == expected
    assert task("No", max_new_tokens=0) == {"text": "", "tokens": []}
    assert task([]) == []


@pytest.mark.parametrize(
    ("prompt", "options", "kind", "said"),
    [
        ("a" * CONTEXT, {}, ExportError, "96 tokens, and the model's context holds 96"),
        ("a" * 10**7, {}, ExportError, "10,000,000 characters"),
        ("", {}, ConfigError, "no tokens"),
        ([{"role": "system", "content": "a"}], {}, ConfigError, "No system role"),
        ([{"role": "user"}], {}, ConfigError, "list of messages"),
        (CHAT[0], {}, ConfigError, "list of messages"),
        ("a", {"temprature": 1}, ConfigError, "temperature"),
        ("a", {"temperature": -1}, ConfigError, "from 0 up"),
        ("a", {"top_p": "high"}, ConfigError, "from 0 to 1"),
        ("a", {"max_new_tokens": 2.5}, ConfigError, "whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_calls_are_refused(mistral, prompt, options, kind, said):
    task = load_task(mistral[1])
    for call in (task, task.stream):
        with pytest.raises(kind, match=said):
            call(prompt, **options)


def test_the_command_answers_a_text_as_a_chat_message(mistral, capsys):
    model, out = mistral
    command = ["run", str(out), CHAT[0]["content"], "--task-options", "max_new_tokens=12"]
    expected = generated(model, [CHAT, CHAT[0]["content"]], 12)
    capsys.readouterr()
    for further, result in zip(([], ["chat=False"]), expected, strict=True):
        assert main([*command, *further, "--json"]) == 0
        assert json.loads(capsys.readouterr().out) == [result]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert [x for x in expected[0]["text"] if not x.isascii()] == [
        x for x in printed if not x.isascii()
    ]


def test_the_decoder_takes_a_dynamic_cache_or_its_own_last_one(mistral):
    model = transformers.AutoModelForCausalLM.from_pretrained(mistral[0])
    run, ids = mmrewrite.load(mistral[1]), torch.arange(20).view(2, 10)
    cache, logits = transformers.DynamicCache(), []
    for start, end in ((0, 7), (7, 8), (8, 10)):
        positions, mask = torch.arange(start, end).repeat(2, 1), torch.ones_like(ids[:, :end])
        outputs = run(ids[:, start:end], mask, positions, past_key_values=cache)
        cache = outputs["present"]
        logits.append(outputs["logits"])
    torch.testing.assert_close(torch.cat(logits, 1), model(ids).logits, atol=1e-3, rtol=0)
    with pytest.raises(ExportError, match=r"past \+ sequence"):
        run(ids[:, :1], mask, positions[:, :1], past_key_values=cache)


def test_onnxruntime_genai_opens_the_directory(mistral):
    for prompt in PROMPTS[::2]:
        assert in_genai(mistral[1], [prompt], 12) == [
            generated(mistral[0], [prompt], 12)[0]["tokens"]
        ]


def test_openvino_keeps_the_cache_in_variables(mistral, tmp_path):
    pytest.importorskip("openvino")
    model = saved(tmp_path / "model", "LlamaForCausalLM", num_hidden_layers=1)
    out = tmp_path / "out"
    options = [f"--model=hf:{model}", "--task=text-generation", f"--work-dir={out}"]
    assert main(["deploy", "openvino", *options]) == 0
    assert (out / "end2end.xml").read_text().count('type="ReadValue"') == 2
    nodes = load_task(out)._session._model.get_runtime_model().get_ops()
    assert "ScaledDotProductAttention" in [x.get_rt_info()["layerType"].astype(str) for x in nodes]
    assert load_task(out)(PROMPTS, max_new_tokens=20) == generated(model, PROMPTS, 20)
    with pytest.raises(ConfigError, match="no chat template"):
        load_task(out)(CHAT)


def test_a_model_with_another_kind_of_state_is_refused(tmp_path, capsys):
    model = saved(tmp_path / "model", "MambaForCausalLM")
    options = [f"--model=hf:{model}", "--task=text-generation", f"--work-dir={tmp_path / 'out'}"]
    assert main(["deploy", "onnxruntime", *options]) != 0
    assert "something other than keys and values" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("Qwen3ForCausalLM", {}),
        ("Qwen2ForCausalLM", {}),
        ("GemmaForCausalLM", {}),
        ("Gemma2ForCausalLM", {"sliding_window": 6}),
        ("Gemma3ForCausalLM", {"sliding_window": 6, "sliding_window_pattern": 2}),
        ("PhiForCausalLM", {}),
        ("Phi3ForCausalLM", {}),
        ("MixtralForCausalLM", {"num_local_experts": 4}),
        ("GPT2LMHeadModel", {}),
        ("GPTNeoXForCausalLM", {}),
        ("OPTForCausalLM", {"ffn_dim": 32}),
    ],
)
def test_architectures_are_fused_and_give_the_greedy_tokens(tmp_path, deploy_task, kind, config):
    model = saved(tmp_path, kind, **config)
    out = deploy_task(model)
    assert load_task(out)(PROMPTS, max_new_tokens=30) == generated(model, PROMPTS, 30)
    assert fused_layers(out) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BloomForCausalLM", "BartForCausalLM"])
def test_a_decoder_without_positions_gives_the_greedy_tokens(tmp_path, deploy_task, kind):
    sizes = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    model = saved(tmp_path, kind, **sizes, init_std=0.5, forced_eos_token_id=None)
    expected = generated(model, PROMPTS, 20)
    assert load_task(deploy_task(model))(PROMPTS, max_new_tokens=20) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers"), [("distilbert/distilgpt2", 6), ("HuggingFaceTB/SmolLM2-135M-Instruct", 30)]
)
def test_published_models_give_the_greedy_tokens(deploy_task, name, layers):
    out = deploy_task(f"hf:{name}")
    assert load_task(out)(PROMPTS, max_new_tokens=30) == generated(name, PROMPTS, 30)
    assert fused_layers(out) == layers
    assert in_genai(out, PROMPTS[::3], 9) == [x["tokens"] for x in generated(name, PROMPTS[::3], 9)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "backend", "has_data"),
    [
        ("MixtralForCausalLM", "onnxruntime", True),
        ("GPT2LMHeadModel", "onnxruntime", False),
        ("Qwen3ForCausalLM", "openvino", True),
    ],
)
def test_int4_from_a_text_file_and_a_later_check(tmp_path, capsys, kind, backend, has_data):
    pytest.importorskip(backend)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "initializer_range": 0.05}
    experts = {"num_local_experts": 3} if "Mixtral" in kind else {}
    model, out = saved(tmp_path / "model", kind, **sizes, **experts), tmp_path / "out"
    (text := tmp_path / "text.txt").write_text("\n".join(PROMPTS * 30), encoding="utf-8")
    options = ["--cfg-options", f"calib_config.data={text}"] if has_data else []
    named = ["--model", f"hf:{model}"]
    task = ["--task", "text-generation", "--precision", "int4", "--work-dir", str(out)]
    assert main(["deploy", backend, *named, *task, *options]) == 0
    said = " ".join(capsys.readouterr().err.split())
    assert ("set aside" if has_data else "Python's documentation") in said and "KL" in said
    assert main(["check", str(out), *named]) == 0
    if backend == "onnxruntime":
        graph = onnx.load(out / "end2end.onnx").graph
        stored = {each.name for each in graph.initializer}
        assert not [
            x for x in graph.node if x.op_type in ("MatMul", "Gemm") and x.input[1] in stored
        ]
        assert sum(x.op_type == "GatherBlockQuantized" for x in graph.node) <= 2  # the tables
        assert fused_layers(out) == 2


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ({"conditions": ["past + sequence <= 6"]}, "right only where"),
        ({"value_ranges": {"position_ids": [0, 5]}}, "holds 6"),
    ],
)
def test_the_loop_keeps_to_narrower_ranges_of_the_file(mistral, tmp_path, limit, said):
    file = shutil.copytree(mistral[1], tmp_path / "copy") / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["parts"][0]["signature"] |= limit
    file.write_text(json.dumps(manifest))
    assert len(load_task(file.parent)("No", max_new_tokens=5)["tokens"]) == 5
    with pytest.raises(ExportError, match=said):
        load_task(file.parent)("No", max_new_tokens=6)
