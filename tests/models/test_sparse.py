"""Patterns and top blocks in a model, and what `register` refuses."""

import numpy as np
import pytest
import torch
import transformers

from blocksparse import patterns
from blocksparse._transformers import chosen as choosing
from blocksparse.transformers import register
from tests.models import tiny
from tests.models.tiny import LENGTH, PAD, REAL, STREAMING, TOKENS, assert_close, generated


def under(stock, tokens, visible):
    return tiny.exact(stock)(tokens, attention_mask=tiny.additive(visible)).logits


@pytest.mark.parametrize(("kind", "window"), [("llama", LENGTH + 5), ("mistral", 9)])
@pytest.mark.parametrize("cache", [None, "static"])
def test_a_pattern_counts_from_the_first_real_token(kind, window, cache):
    stock = tiny.model(kind)
    got = generated(tiny.ours(stock, STREAMING, 8), TOKENS, REAL, cache_implementation=cache)
    for sample, pad in enumerate((0, PAD)):
        tokens = torch.cat([TOKENS[sample, pad:], got[sample, :-1].argmax(-1)])[None]
        visible = np.triu(tiny.streaming(tokens.shape[1]), 1 - window)
        assert_close(got[sample], under(stock, tokens, visible)[0, -5:])


@pytest.mark.parametrize("way", ["position_ids", "cu_seq_lens", "dense mask"])
def test_a_pattern_starts_anew_in_each_document(way):
    stock, ends = tiny.model(), (14, 27)
    positions = torch.stack([torch.cat([torch.arange(n), torch.arange(LENGTH - n)]) for n in ends])
    second = torch.arange(LENGTH) >= torch.tensor(ends)[:, None]
    bounds = torch.tensor([0, ends[0], LENGTH, LENGTH + ends[1], 2 * LENGTH])
    options = {
        "position_ids": {"use_cache": False},
        "cu_seq_lens": {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds},
        "dense mask": {
            "attention_mask": (second[:, None, :, None] == second[:, None, None]).tril()
        },
    }
    got = tiny.ours(stock, STREAMING, 8)(TOKENS, position_ids=positions, **options[way]).logits
    for sample, end in enumerate(ends):
        for rows in slice(0, end), slice(end, LENGTH):
            tokens = TOKENS[sample, None, rows]
            want = under(stock, tokens, tiny.streaming(tokens.shape[1]))
            assert_close(got[sample, None, rows], want)


def test_a_pattern_for_each_layer():
    sliding = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    plain, stock = (tiny.model("qwen2", num_key_value_heads=2, **x) for x in ({}, sliding))
    got = tiny.ours(plain, lambda layer: patterns.window(5, 0) if layer == 1 else None, 16)
    assert_close(got(TOKENS).logits, tiny.exact(stock)(TOKENS).logits)


def test_there_is_no_length_to_declare():
    stock, tokens = tiny.model(num_hidden_layers=1), TOKENS.view(1, -1).repeat(1, 12)[:, :1022]
    got = generated(tiny.ours(stock, STREAMING, 8), tokens, None)
    tokens = torch.cat([tokens, got[:, :-1].argmax(-1)], 1)
    assert_close(got, under(stock, tokens, tiny.streaming(1026))[:, -5:])


@pytest.mark.parametrize("text", ["bigbird(4, 3, 1, 2)", "neighborhood((5, 9), 3)"])
def test_patterns_that_have_a_length_take_the_inputs(text):
    stock = tiny.model("bert", transformers.AutoModelForMaskedLM)
    visible = patterns.parse(text).layout(LENGTH).to_mask()[0]
    assert_close(tiny.ours(stock, text, 8)(TOKENS).logits, under(stock, TOKENS, visible))


@pytest.fixture
def choices(monkeypatch):
    """The selections that a model makes."""
    made, top_blocks = [], choosing.top_blocks

    def note(*arguments, **options):
        made.append(top_blocks(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(choosing, "top_blocks", note)
    return made


@pytest.mark.parametrize("training", [False, True])
def test_top_blocks_attends_to_what_it_chose(training, choices):
    stock = tiny.model(num_hidden_layers=1)
    got = tiny.ours(stock, block_size=8, top_blocks=3).train(training)(TOKENS).logits
    (chosen,) = choices
    assert (chosen.per_query, chosen.causal, chosen.blocks.shape[3]) == (training, True, 3)
    ids = chosen.blocks.repeat_interleave(1 if training else 8, 1)[:, :LENGTH].transpose(1, 2)
    visible = (ids[..., None] == torch.arange(LENGTH) // 8).any(3).tril()
    assert not visible[:, :, -1].all()
    mask = torch.where(visible, 0.0, -torch.inf).double()
    assert_close(got, tiny.exact(stock)(TOKENS, attention_mask=mask).logits)


def test_top_blocks_decodes_exactly(choices):
    stock = tiny.model(num_hidden_layers=1)  # whose cache does not depend on the attention
    got = generated(tiny.ours(stock, block_size=8, top_blocks=3), TOKENS[:1], None)
    tokens = torch.cat([TOKENS[:1], got[:, :-1].argmax(-1)], 1)
    assert_close(got[:, 1:], tiny.exact(stock)(tokens).logits[:, -4:])
    assert len(choices) == 1


@pytest.mark.parametrize("training", [False, True])
def test_top_blocks_treats_a_padded_or_packed_text_as_alone(training):
    model = tiny.ours(tiny.model(), block_size=8, top_blocks=4).train(training)
    alone = model(TOKENS[1:, PAD:]).logits
    positions = torch.cat([torch.arange(PAD), torch.arange(LENGTH - PAD)])[None]
    padded = model(TOKENS, attention_mask=REAL).logits
    packed = model(TOKENS, position_ids=positions, use_cache=False).logits
    after = model(TOKENS.roll(-PAD, 1), attention_mask=REAL.flip(1)).logits
    static = generated(model, TOKENS, REAL, cache_implementation="static")
    assert_close([padded[1:, PAD:], packed[1:, PAD:], after[1:, :-PAD]], [alone] * 3)
    assert_close(static[1:, 0], alone[:, -1])


def test_top_blocks_with_a_position_bias_and_padding():
    stock = tiny.model("t5", transformers.AutoModelForTextEncoding, d_kv=8, d_ff=24)
    model = tiny.ours(stock, block_size=8, top_blocks=2)
    got = model(TOKENS, attention_mask=REAL).last_hidden_state
    assert_close(got[1:, PAD:], model(TOKENS[1:, PAD:]).last_hidden_state)


def test_top_blocks_checks_guessed_tokens_exactly(choices):
    model, cache = tiny.ours(tiny.model(), block_size=8, top_blocks=3), transformers.DynamicCache()
    model(TOKENS, cache=cache)
    model(TOKENS[:, :11], cache=cache)
    assert len(choices) == 2  # one for each layer


@pytest.mark.parametrize("hidden", [-torch.inf, -1e4])
def test_a_dense_mask_shows_where_the_text_starts(hidden):
    model = tiny.ours(tiny.model(), STREAMING, 8)
    mask = torch.where(REAL.bool()[:, None, None].expand(-1, 1, LENGTH, -1).tril(), 0.0, hidden)
    assert_close(
        model(TOKENS, attention_mask=mask).logits[1:, PAD:], model(TOKENS[1:, PAD:]).logits
    )


def test_a_two_way_prompt_in_a_static_cache_is_no_cross_attention():
    stock = tiny.model()
    for layer in stock.model.layers:
        layer.self_attn.is_causal = False
    model = tiny.ours(stock, "window(5, 5)", 8)
    cache = transformers.StaticCache(model.config, LENGTH + 9)
    spans = {"block_sequence_ids": torch.zeros_like(TOKENS)}
    mask = transformers.masking_utils.create_causal_mask(
        model.config, torch.empty(2, LENGTH, 0), None, cache, **spans
    )
    near = abs(np.arange(LENGTH) - np.arange(LENGTH)[:, None]) <= 5
    assert_close(model(TOKENS, attention_mask=mask, cache=cache).logits, under(stock, TOKENS, near))


@pytest.mark.parametrize(("window", "layers"), [(9, 0), (LENGTH, 2)])
def test_top_blocks_leaves_a_models_own_window(window, layers, choices):
    tiny.ours(tiny.model("mistral", sliding_window=window), block_size=8, top_blocks=3)(TOKENS)
    assert len(choices) == layers


def test_top_blocks_under_a_dense_mask_warns():
    stock, visible = tiny.model(), tiny.streaming(LENGTH)
    with pytest.warns(UserWarning, match="top_blocks cannot choose"):
        got = tiny.ours(stock, None, 8, 3)(TOKENS, attention_mask=tiny.additive(visible))
    assert_close(got.logits, under(stock, TOKENS, visible))


@pytest.mark.parametrize(
    "keyword", ["indices", "block_indices", "a_selection_of_the_future", "output_attentions"]
)
def test_a_keyword_that_cannot_be_honoured_is_an_error(keyword):
    value = True if keyword == "output_attentions" else torch.zeros(2, LENGTH, 4, dtype=int)
    with pytest.raises(ValueError, match=keyword):
        tiny.ours(tiny.model())(TOKENS, **{keyword: value})


def _step_under_a_dense_mask():
    model = tiny.ours(tiny.model(), STREAMING)
    cache = transformers.DynamicCache()
    model(TOKENS, cache=cache)
    model(TOKENS[:, :1], cache=cache, attention_mask=torch.zeros(2, 1, 1, LENGTH + 1))


def _vit_by_layer():
    stock = tiny.model("vit", transformers.AutoModel, image_size=8, patch_size=4)
    tiny.ours(stock, lambda layer: None)(torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: register("sdpa"), ValueError, "name must not"),
        (lambda: register("my_flash"), ValueError, "name must not"),
        (lambda: register(patterns.causal()), TypeError, "name must be a string"),
        (lambda: register("x", "windw(1, 1)"), ValueError, "window"),
        (lambda: register("x", patterns.causal().layout(8)), TypeError, "got Layout"),
        (lambda: register("x", block_size=12), ValueError, "block_size"),
        (lambda: register("x", top_blocks=0), ValueError, "top_blocks"),
        (lambda: register("x", "causal", top_blocks=4), ValueError, "both"),
        (lambda: tiny.ours(tiny.model(), lambda n: n)(TOKENS), TypeError, r"pattern\(0\) must"),
        (lambda: generated(tiny.ours(tiny.model(), "bigbird"), TOKENS, REAL), ValueError, "random"),
        (_step_under_a_dense_mask, ValueError, "dense attention mask"),
        (_vit_by_layer, ValueError, "layer_idx"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
