"""A decoder's key/value cache goes out of one call of a file and into the next."""

import inspect

import pytest
import torch

import mmrewrite

transformers = pytest.importorskip("transformers")


def test_one_file_reads_a_prompt_and_then_single_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.MistralConfig(
        num_attention_heads=2, num_key_value_heads=1, sliding_window=6, **sizes
    )
    model, tokens = transformers.MistralForCausalLM(config).eval(), torch.randint(50, (1, 10))
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with torch.no_grad():
        cache = model(tokens[:, :2], **{name: transformers.DynamicCache()})[name]
    axes = {"input_ids": {1: "length"}, name: {2: mmrewrite.Axis("past", min=0)}}
    mmrewrite.export(model, (tokens[:, :3],), {name: cache}, work_dir=tmp_path, dynamic_axes=axes)
    run, logits = mmrewrite.load(tmp_path), []
    first = run(tokens, **{name: transformers.DynamicCache()}).logits
    torch.testing.assert_close(first, model(tokens).logits)
    made = model.generate(tokens[:, :4], max_new_tokens=1, **{name: (own := type(cache)())})
    torch.testing.assert_close(run(made[:, 4:], **{name: own}).logits, model(made).logits[:, 4:])
    cache.crop(-2)
    for step in tokens.split([4, 1, 1, 1, 3], dim=1):
        output = run(step, **{name: cache})
        cache = output[name]
        logits.append(output.logits)
    torch.testing.assert_close(torch.cat(logits, 1), model(tokens).logits)


@pytest.mark.slow
def test_generate_runs_on_deployed_parts_past_the_end_of_a_sliding_window(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.MistralConfig(
        num_attention_heads=2,
        num_key_value_heads=1,
        sliding_window=8,
        initializer_range=0.5,
        **sizes,
    )
    model = transformers.MistralForCausalLM(config).eval()

    def generate(length, count):
        ids = torch.arange(5, 5 + length)[None]
        return model.generate(ids, max_new_tokens=count, min_new_tokens=count)

    expected = [generate(2, 20), generate(13, 5)]
    with pytest.warns(UserWarning, match="cumulative_length"):  # it must fit the cache's length
        mmrewrite.export_pipeline(
            model, lambda: (generate(3, 3), generate(4, 9)), work_dir=tmp_path
        )
    torch.nn.init.zeros_(model.lm_head.weight)
    with mmrewrite.deployed(model, tmp_path):
        torch.testing.assert_close([generate(2, 20), generate(13, 5)], expected)
