"""Patterns and top blocks in a model, and what `register` refuses."""

import numpy as np
import pytest
import torch
import transformers

from blocksparse import patterns
from blocksparse._transformers.calls import chosen as choosing
from blocksparse.transformers import register
from tests.transformers import tiny
from tests.transformers.tiny import LENGTH, PAD, REAL, STREAMING, TOKENS, assert_close, generated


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
    assert (chosen.per_query, chosen.causal, chosen.blocks.shape[3]) == (True, True, 3)
    ids = chosen.blocks.transpose(1, 2)
    visible = (ids[..., None] == torch.arange(LENGTH) // 8).any(3).tril()
    assert not visible[:, :, -1].all()
    mask = torch.where(visible, 0.0, -torch.inf).double()
    assert_close(got, tiny.exact(stock)(TOKENS, attention_mask=mask).logits)


def best_blocks(q, k, visible, count, is_causal):
    """The keys that one head's queries keep of the visible ones, by the manual's rule."""
    blocks, kept = np.arange(LENGTH) // 8, np.zeros_like(visible)
    for i, shown in enumerate(visible):
        scores = {n: (k[shown & (blocks == n)] @ q[i]).mean() for n in set(blocks[shown])}
        if is_causal:
            scores |= {min(scores): np.inf, blocks[i]: np.inf}
        else:
            scores |= {n: np.inf for n in scores if not shown[blocks == n].all()}
        kept[i] = shown & np.isin(blocks, sorted(scores, key=scores.get)[-count:])
    return kept


def choosing_densely(stock, count, is_causal):
    def attend(module, q, k, v, mask, scaling, **_):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        visible = (mask[0, 0] > -1e4).numpy()
        heads = zip(q.flatten(0, 1).numpy(), k.flatten(0, 1).numpy(), strict=True)
        kept = np.stack([best_blocks(*x, visible, count, is_causal) for x in heads])
        assert (kept != visible).any()
        kept = torch.tensor(kept).unflatten(0, q.shape[:2])
        weights = torch.where(kept, q @ k.mT * scaling, -torch.inf).softmax(3)
        return (weights @ v).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("densely", attend)
    transformers.AttentionMaskInterface.register("densely", transformers.masking_utils.eager_mask)
    exact = tiny.exact(stock)
    exact.set_attn_implementation("densely")
    return exact


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mistral", {"sliding_window": 35}),
        ("llama4_text", {"attention_chunk_size": 36}),
        ("modernbert", {"local_attention": 40, "layer_types": ["sliding_attention"] * 2}),
        ("llama", {}),
    ],
)
@torch.no_grad()
def test_top_blocks_chooses_among_what_the_models_mask_shows(kind, options, monkeypatch):
    monkeypatch.setattr(choosing, "_QUERIES_AT_ONCE", 16)
    stock, mask = tiny.model(kind, transformers.AutoModel, **options), None
    if kind == "llama":
        scattered = np.random.default_rng(0).random((LENGTH, LENGTH)) < 0.7
        mask = tiny.additive(np.tril(scattered) | np.eye(LENGTH, dtype=bool))
    want = choosing_densely(stock, 3, kind != "modernbert")(TOKENS, attention_mask=mask)
    assert_close(tiny.ours(stock, None, 8, 3)(TOKENS, attention_mask=mask)[0], want[0])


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


@pytest.mark.parametrize("side", ["left", "right", "middle"])
@pytest.mark.parametrize("reads_its_mask", [False, True])
def test_random_blocks_are_drawn_for_each_samples_own_length(side, reads_its_mask):
    def with_a_copy(_, args, given):
        mask = given["attention_mask"]
        return args, given | {"attention_mask": None if mask is None else mask.clone()}

    model = tiny.ours(tiny.model("bert", transformers.AutoModel), "bigbird(4, 3, 1, 2)", 8)
    for layer in model.encoder.layer if reads_its_mask else ():
        layer.attention.self.register_forward_pre_hook(with_a_copy, with_kwargs=True)
    real = REAL.roll({"left": 0, "right": -PAD, "middle": 9}[side], 1).bool()
    got = model(TOKENS, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0))[0]
    for sample, own in enumerate(real):
        assert_close(got[sample, own], model(TOKENS[sample, None, own])[0][0])


def test_a_dense_masks_padding_between_tokens_takes_no_positions():
    model, real = tiny.ours(tiny.model(), STREAMING, 8), REAL.roll(9, 1).bool()
    mask = real[:, None, None].expand(-1, 1, LENGTH, -1).tril()
    got = model(TOKENS, attention_mask=mask, position_ids=real.cumsum(1) - 1).logits
    assert_close(got[1, real[1]], model(TOKENS[1:, real[1]]).logits[0])


@pytest.mark.parametrize("options", [{"pattern": STREAMING}, {"top_blocks": 3}])
@pytest.mark.parametrize("cast", [lambda x: x.to(torch.bfloat16), torch.Tensor.half])
def test_a_cast_of_the_mask_changes_nothing(options, cast, monkeypatch):
    model = tiny.ours(tiny.model(), block_size=8, **options)
    want = generated(model, TOKENS, REAL)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, given: (
                args,
                given | {"attention_mask": cast(given["attention_mask"])},
            ),
            with_kwargs=True,
        )
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", None)
    assert torch.equal(generated(model, TOKENS, REAL), want)


@pytest.mark.parametrize(
    "keyword", ["block_indices", "sinks", "a_selection_of_the_future", "output_attentions"]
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


def test_a_name_may_resemble_a_pattern():
    for name in ("causal", "full", "full (baseline)", "windowed(2)"):
        assert register(name) == name
    assert register("window(7, 0)", "window(7, 0)") == "window(7, 0)"


def _vit_under(pattern):
    stock = tiny.model("vit", transformers.AutoModel, image_size=8, patch_size=4)
    tiny.ours(stock, pattern)(torch.zeros(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: register("sdpa"), ValueError, "name must not"),
        (lambda: register("my_flash"), ValueError, "name must not"),
        (lambda: register(patterns.causal()), TypeError, "name must be a string"),
        (lambda: register("window(127, 0)"), ValueError, "looks like a pattern"),
        (lambda: register("window(127)", tolerance=0.1), ValueError, "looks like a pattern"),
        (lambda: register("(Causal | sinks(4))"), ValueError, "looks like a pattern"),
        (lambda: register("x", "windw(1, 1)"), ValueError, "window"),
        (lambda: register("x", patterns.causal().layout(8)), TypeError, "got Layout"),
        (lambda: register("x", block_size=12), ValueError, "block_size"),
        (lambda: register("x", top_blocks=0), ValueError, "top_blocks"),
        (lambda: register("x", "causal", top_blocks=4), ValueError, "both"),
        (lambda: tiny.ours(tiny.model(), lambda n: n)(TOKENS), TypeError, r"pattern\(0\) must"),
        (lambda: generated(tiny.ours(tiny.model(), "bigbird"), TOKENS, REAL), ValueError, "random"),
        (_step_under_a_dense_mask, ValueError, "dense attention mask"),
        (lambda: _vit_under(lambda layer: None), ValueError, "its layer has no pattern"),
        (lambda: _vit_under("neighborhood((3, 3), 3, prefix=1)"), ValueError, "grid.* 10 .* 5"),
        (lambda: register("x", "causal", modules=3), TypeError, "modules must be a glob"),
        (lambda: register("x", "causal", modules=[]), ValueError, "modules must have"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
