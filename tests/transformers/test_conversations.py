"""A text has the same logits however it is batched, padded, packed or cut into calls."""

import numpy as np
import pytest
import torch
import transformers

from tests.transformers import tiny
from tests.transformers.tiny import STREAMING, assert_close

SETTINGS = {
    "streaming": {"pattern": STREAMING},
    "strided": {"pattern": "fixed(8, 2) | strided(5)"},
    "top_blocks": {"top_blocks": 3},
}
MODELS = {"llama": {}, "mistral": {"sliding_window": 35}, "gpt_oss": {"sliding_window": 35}}


def in_turns(model, texts, rng, cache, has_gaps):
    """Each call brings the next few tokens of every text, and padding for the rest."""
    pending, real, logits = list(texts), torch.zeros(len(texts), 0, dtype=bool), []
    longest = max(map(len, texts))
    while any(len(x) for x in pending):
        width, done = int(rng.choice([1, 1, 2, 7, 20, 40])), real.shape[1]
        if has_gaps:
            new = torch.tensor(
                rng.random((len(texts), width)) < rng.choice([0.4, 1], (len(texts), 1))
            )
        else:
            new = done + torch.arange(width) >= torch.tensor([[longest - len(x)] for x in texts])
        new &= new.cumsum(1) <= torch.tensor([[len(x)] for x in pending])
        tokens = torch.tensor(rng.integers(2, 40, new.shape))
        for sample, count in enumerate(new.sum(1)):
            tokens[sample, new[sample]] = pending[sample][:count]
            pending[sample] = pending[sample][count:]
        real = torch.cat([real, new], 1)
        positions = (real.cumsum(1) - 1).clamp(min=0)[:, done:]
        logits.append(model(tokens, real, position_ids=positions, cache=cache).logits)
    return [x[own] for x, own in zip(torch.cat(logits, 1), real, strict=True)]


def in_a_pack(model, texts, way):
    lengths = [len(x) for x in texts]
    positions = torch.cat([torch.arange(n) for n in lengths])[None]
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    options = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds} if way else {"use_cache": False}
    logits = model(torch.cat(texts)[None], position_ids=positions, **options).logits
    return logits[0].split(lengths)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_random_conversations(kind, setting, seed):
    rng = np.random.default_rng([seed, len(kind), len(setting)])
    model = tiny.ours(tiny.model(kind, **MODELS[kind]), block_size=8, **SETTINGS[setting])
    model.train(seed % 2 == 1)
    texts = [
        torch.tensor(rng.integers(2, 40, n))
        for n in (rng.integers(60, 90), *rng.integers(1, 90, 2))
    ]
    alone = [model(x[None]).logits[0] for x in texts]

    own_caches = (
        transformers.DynamicCache(config=model.config),
        transformers.StaticCache(model.config, 140),
    )
    for cache in own_caches:
        assert_close(in_turns(model, texts, rng, cache, has_gaps=False), alone)
    # A sliding cache drops keys by their slots, so gaps need one that keeps them all.
    assert_close(in_turns(model, texts, rng, transformers.DynamicCache(), has_gaps=True), alone)
    if kind == "llama":
        assert_close(
            in_turns(model, texts, rng, transformers.StaticCache(model.config, 400), True), alone
        )
    assert_close(in_a_pack(model, texts, seed // 2), alone)


GEMMA_4 = {
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 35},
    **{"layer_types": ["sliding_attention", "full_attention"] * 2, "num_key_value_heads": 2},
    **{"vocab_size_per_layer_input": 40, "hidden_size_per_layer_input": 8},
    **{"head_dim": 8, "global_head_dim": 8},
}


@pytest.mark.parametrize("setting", ["streaming", "top_blocks"])
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize(("kind", "options"), [("doge", {}), ("gemma4_text", GEMMA_4)])
@torch.no_grad()
def test_models_that_edit_their_mask_generate_as_they_read(kind, options, cache, setting):
    model = tiny.ours(tiny.model(kind, **options), block_size=8, **SETTINGS[setting])
    got = tiny.generated(model, tiny.TOKENS, tiny.REAL, cache_implementation=cache)[1]
    text = torch.cat([tiny.TOKENS[1, tiny.PAD :], got[:-1].argmax(-1)])
    assert_close(got, model(text[None]).logits[0, -5:])


@pytest.mark.parametrize("setting", ["streaming", "top_blocks"])
@torch.no_grad()
def test_the_last_logits_of_a_pack_in_layers_that_compute_no_others(setting):
    model = tiny.ours(tiny.model("gemma4_text", **GEMMA_4), block_size=8, **SETTINGS[setting])
    positions = torch.cat([torch.arange(5), torch.arange(tiny.LENGTH - 5)])[None]
    got = model(tiny.TOKENS, position_ids=positions, use_cache=False, logits_to_keep=3).logits
    assert_close(got, model(tiny.TOKENS[:, 5:]).logits[:, -3:])


@pytest.mark.parametrize("setting", ["streaming", "top_blocks"])
@torch.no_grad()
def test_assisted_generation_loses_nothing(setting):
    model = tiny.ours(tiny.model(), block_size=8, **SETTINGS[setting])
    options = {"input_ids": tiny.TOKENS[:1], "max_new_tokens": 20, "do_sample": False}
    assisted = model.generate(**options, prompt_lookup_num_tokens=5)
    assert torch.equal(assisted, model.generate(**options))
