"""Deploy an encoder-decoder from transformers as two files, and decode greedily with them.

`start` runs the encoder and the first tokens, and returns the caches. `step` adds one token.
Older releases of transformers call the cache `past_key_values`.
"""

import torch

import mmrewrite


def deploy(model, source, prompt, work_dir, source_axis=None):
    """`source_axis` is the axis of `source` whose length varies, if there is one."""
    varies = source_axis is not None
    mmrewrite.export(
        model,
        (source,),
        {"decoder_input_ids": prompt},
        work_dir=f"{work_dir}/start",
        dynamic_axes=[{source_axis: "source"} if varies else None],
    )
    with torch.no_grad():
        first = model(source, decoder_input_ids=prompt)
    axes = {"cache.self_attention_cache": {2: "past"}}
    if varies:
        axes["cache.cross_attention_cache"] = {2: "source"}
        axes["encoder_outputs"] = {1: "source"}
    inputs = step_inputs(first, first.encoder_last_hidden_state)
    mmrewrite.export(model, (), inputs, work_dir=f"{work_dir}/step", dynamic_axes=axes)
    return mmrewrite.load(f"{work_dir}/start"), mmrewrite.load(f"{work_dir}/step")


def step_inputs(output, encoded):
    return {
        "decoder_input_ids": output.logits[:, -1:].argmax(-1),
        "encoder_outputs": (encoded,),
        "cache": output.cache,
    }


def decode(start, step, source, prompt, end_token, limit=40):
    output, tokens = start(source, decoder_input_ids=prompt), []
    encoded = output.encoder_last_hidden_state
    while len(tokens) < limit:
        inputs = step_inputs(output, encoded)
        tokens.append(inputs["decoder_input_ids"].item())
        if tokens[-1] == end_token:
            break
        output = step(**inputs)
    return tokens
