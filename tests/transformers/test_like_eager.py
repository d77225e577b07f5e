"""With no pattern, a model gives what it gives with `eager`."""

import pytest
import torch
import transformers
from transformers import masking_utils

from blocksparse._transformers import layouts
from tests.transformers import tiny
from tests.transformers.tiny import LENGTH, REAL, TOKENS, assert_close, generated, with_gradients

PACKED = torch.stack([torch.cat([torch.arange(n), torch.arange(LENGTH - n)]) for n in (14, 27)])


@pytest.fixture
def no_dense_mask(monkeypatch):
    """Returns a function after whose call nothing may make one."""
    return lambda: monkeypatch.setattr(masking_utils, "sdpa_mask", None)


def check(stock, observe, before_ours=lambda: None):
    want = observe(tiny.exact(stock))
    before_ours()
    assert_close(observe(tiny.ours(stock)), want)


@pytest.mark.parametrize("kind", tiny.DECODERS)
def test_decoders_train_and_generate(kind, no_dense_mask):
    def observe(model):
        logits = model(TOKENS, attention_mask=REAL).logits[REAL.bool()]
        packed = model(TOKENS, position_ids=PACKED, use_cache=False).logits
        caches = {}, {"cache_implementation": "static"}, {"prefill_chunk_size": 16}
        steps = [generated(model, TOKENS, REAL, **options) for options in caches]
        return [*with_gradients(model, logits), *with_gradients(model, packed), *steps]

    check(tiny.model(kind), observe, no_dense_mask)


@pytest.mark.parametrize(
    ("kind", "options"), [("bert", {}), ("modernbert", {"local_attention": 12})]
)
def test_encoders(kind, options, no_dense_mask):
    def observe(model):
        real = REAL.flip(1)
        return with_gradients(model, model(TOKENS, attention_mask=real).logits[real.bool()])

    check(tiny.model(kind, transformers.AutoModelForMaskedLM, **options), observe, no_dense_mask)


def encoder_decoder(kind):
    sizes = {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 1}
    if kind == "bart":
        sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.25}
        sizes |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "forced_eos_token_id": None}
    return tiny.model(kind, transformers.AutoModelForSeq2SeqLM, **sizes)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_encoder_decoders_with_and_without_a_position_bias(kind, no_dense_mask):
    def observe(model):
        real = REAL.flip(1)
        logits = model(TOKENS, attention_mask=real, decoder_input_ids=TOKENS[:, :20]).logits
        caches = {}, {"cache_implementation": "static"}
        steps = [generated(model, TOKENS, real, **options) for options in caches]
        return [*with_gradients(model, logits), *steps]

    check(encoder_decoder(kind), observe, no_dense_mask)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_pattern_leaves_cross_attention_alone_even_at_equal_lengths(kind):
    stock = encoder_decoder(kind)
    for module in stock.modules():
        if kind == "bart" and hasattr(module, "is_causal"):
            module.is_decoder = False  # as in models where only `forward` knows
    near = abs(torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]) <= 5
    exact = tiny.exact(stock)
    encoded = exact.get_encoder()(TOKENS, attention_mask=tiny.additive(near))
    want = exact(
        encoder_outputs=encoded,
        decoder_input_ids=TOKENS,
        decoder_attention_mask=tiny.additive(near.tril()),
    )
    got = tiny.ours(stock, "window(5, 5)", 8)(TOKENS, decoder_input_ids=TOKENS)
    assert_close(got.logits, want.logits)


def test_a_model_that_makes_no_mask():
    stock = tiny.model("vit", transformers.AutoModel, image_size=24, patch_size=4)
    pixels = torch.randn(2, 3, 24, 24)
    check(stock, lambda model: model(pixels.to(model.dtype)).last_hidden_state)


def test_a_dense_mask_may_be_additive_or_bool():
    visible = (torch.rand(LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=bool)
    stock, mask = tiny.model(), tiny.additive(visible)
    want = tiny.exact(stock)(TOKENS, attention_mask=mask).logits
    for given in mask, mask.float(), visible[None, None]:
        assert_close(tiny.ours(stock)(TOKENS, attention_mask=given).logits, want)


GROUPS = torch.tensor([[-1] * 5 + [0] * 9 + [-1] * (LENGTH - 14)] * 2)
SHUFFLED = torch.randperm(LENGTH, generator=torch.Generator().manual_seed(0)).expand(2, -1)
OVERLAYS = {
    "or": {"or_mask_function": lambda b, h, i, j: j < 7},
    "blocks": {"block_sequence_ids": GROUPS},
    "stride": {"and_mask_function": lambda b, h, i, j: (i - j) % 3 == 0},
    "window": {"and_mask_function": lambda b, h, i, j: i - j <= 4},
    "in a table's order": {
        "and_mask_function": lambda b, h, i, j: SHUFFLED[b, j] <= SHUFFLED[b, i]
    },
    "classes": {"and_mask_function": lambda b, h, i, j: SHUFFLED[b, i] // 9 == SHUFFLED[b, j] // 9},
    "two chunks": {"and_mask_function": lambda b, h, i, j: (i // 7 == j // 7) & (i // 5 == j // 5)},
    "by torch": {"and_mask_function": lambda b, h, i, j: torch.eq(i // 8, j // 8)},
}


def mask_of(model, **options):
    embeddings = torch.empty(2, LENGTH, 0, dtype=model.dtype)
    return masking_utils.create_causal_mask(model.config, embeddings, REAL, None, **options)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_models_own_mask_function_needs_no_bias(overlay, monkeypatch):
    def observe(model):
        return model(TOKENS, attention_mask=mask_of(model, **OVERLAYS[overlay])).logits[REAL.bool()]

    check(tiny.model(), observe, lambda: monkeypatch.setattr(masking_utils, "eager_mask", None))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_that_the_model_edits(in_place):
    def observe(model):
        mask = mask_of(model).to("cpu").contiguous()
        mask = mask if in_place else mask.clone()
        mask[..., 20:25] = 0  # opens later keys
        return model(TOKENS, attention_mask=mask).logits[REAL.bool()]

    check(tiny.model(), observe)


def test_the_bounds_of_flash_attention_keep_documents_apart():
    stock, bounds = tiny.model(), torch.tensor([0, 14, LENGTH], dtype=torch.int32)
    inputs = {"input_ids": TOKENS[:1], "position_ids": PACKED[:1]}
    got = tiny.ours(stock)(**inputs, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds.clone())
    assert_close(got.logits, tiny.exact(stock)(**inputs, use_cache=False).logits)
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k must be equal"):
        tiny.ours(stock)(**inputs, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds // 2)
    with pytest.raises(ValueError, match="to all the tokens"):
        tiny.ours(stock)(**inputs, cu_seq_lens_q=bounds[:2], cu_seq_lens_k=bounds[:2])


def test_causal_attention_needs_no_layout(monkeypatch):
    monkeypatch.setattr(layouts, "_built", None)
    check(tiny.model(), lambda model: generated(model, TOKENS, REAL))


@pytest.mark.slow
@torch.no_grad()
def test_a_long_causal_prompt():
    """Nearly all of it is padding, which takes no time."""
    stock = tiny.model(auto=transformers.AutoModel, num_hidden_layers=1, hidden_size=8)
    tokens = torch.nn.functional.pad(TOKENS[:1], (2**18, 0))
    real = tokens != 0
    got = tiny.ours(stock)(tokens, real, (real.cumsum(1) - 1).clamp(min=0), use_cache=False)[0]
    assert_close(got[:, -LENGTH:], tiny.exact(stock)(TOKENS[:1])[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_seed_and_survives_checkpointing(reentrant):
    model = tiny.ours(tiny.model("mistral", attention_dropout=0.3)).train()

    def step(seed):
        torch.manual_seed(seed)
        model.zero_grad()
        model(TOKENS, attention_mask=REAL, labels=TOKENS, use_cache=False).loss.backward()
        return torch.cat([x.grad.flatten() for x in model.parameters()])

    first = step(0)
    assert not torch.allclose(first, step(1), atol=1e-3)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(0), first)


def test_bfloat16_and_autocast():
    stock = tiny.model("gemma2")
    want = tiny.exact(stock)(TOKENS, attention_mask=REAL).logits[REAL.bool()]
    with torch.autocast("cpu"):
        mixed = tiny.ours(stock)(TOKENS, attention_mask=REAL)
    for got in mixed, tiny.ours(stock).bfloat16()(TOKENS, attention_mask=REAL):
        assert (got.logits[REAL.bool()] - want).norm() < 0.05 * want.norm()
