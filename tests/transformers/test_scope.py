"""Which attention modules take a setting, and what `summary` says of them."""

import pickle

import numpy as np
import pytest
import torch
import transformers

from blocksparse.transformers import register, summary
from tests.transformers import tiny, zoo
from tests.transformers.test_like_eager import encoder_decoder
from tests.transformers.tiny import LENGTH, REAL, STREAMING, TOKENS, assert_close

TEXT = "window(12, 0) | sinks(2)"


def sparse_in(model):
    return {name: x for name, x in summary(model).items() if not x.startswith("exact: ")}


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_one_way_pattern_leaves_an_encoder_as_it_is(kind):
    stock = encoder_decoder(kind)
    inputs = {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
    want = tiny.exact(stock)(**inputs, decoder_attention_mask=tiny.additive(tiny.streaming(LENGTH)))
    assert_close(tiny.ours(stock, STREAMING, 8)(**inputs).logits, want.logits)


def test_a_summary_before_any_call():
    model = tiny.ours(encoder_decoder("t5"), STREAMING)
    assert {name: x for name, x in summary(model).items() if ".block.1." in name} == {
        "encoder.block.1.layer.0.SelfAttention": "exact: it is two-way, and the pattern is one-way",
        "decoder.block.1.layer.0.SelfAttention": TEXT,
        "decoder.block.1.layer.1.EncDecAttention": "exact: cross-attention",
    }
    assert set(summary(tiny.ours(tiny.model(), top_blocks=5)).values()) == {"top_blocks=5"}
    assert set(summary(tiny.model()).values()) == {"exact: it uses eager"}


@pytest.mark.parametrize(
    "modules", ["encoder", "enc*", ["*coder.block.[01].layer.0.*", "encoder.*"]]
)
def test_modules_overrides_that(modules):
    stock = encoder_decoder("t5")
    model = tiny.ours(stock, STREAMING, 8, modules=modules)
    visible = tiny.streaming(LENGTH) | (np.arange(LENGTH) < 2)
    want = tiny.exact(stock).encoder(TOKENS, attention_mask=tiny.additive(visible))
    assert_close(model.encoder(TOKENS)[0], want[0])
    assert len(sparse_in(model)) == (4 if isinstance(modules, list) else 2)


def test_a_glob_that_matches_nothing():
    with pytest.raises(ValueError, match=r"'\*\.mlp'.*'model\.layers\.0\.self_attn'"):
        tiny.ours(tiny.model(), STREAMING, modules=["*.self_attn", "*.mlp"])


def test_registering_a_name_again_changes_the_modules():
    model = tiny.model()
    model.set_attn_implementation(register("again", STREAMING, modules="*.0.*"))
    register("again", STREAMING, modules="*.1.*")
    assert sparse_in(model) == {"model.layers.1.self_attn": TEXT}
    assert_close(
        model(TOKENS).logits, tiny.ours(model, lambda n: STREAMING if n else None)(TOKENS).logits
    )


def test_towers_that_are_given_other_names_later():
    model = zoo.build(zoo.config_of("llava"), register("at_first", STREAMING))
    model.set_attn_implementation({"text_config": register("later", top_blocks=3)})
    zoo.output(model)
    assert set(sparse_in(model).values()) == {"top_blocks=3"}
    model.set_attn_implementation({"text_config": "eager", "vision_config": "eager"})
    assert_close(zoo.output(model), zoo.output(zoo.build(zoo.config_of("llava"), "eager")))


def test_a_model_with_its_own_attention():
    stock = tiny.model("mpnet", transformers.AutoModel)
    with pytest.raises(ValueError, match=r"MPNetModel.*AttentionInterface"):
        tiny.ours(stock, "window(2, 2)")
    assert list(summary(stock)) == [f"encoder.layer.{n}.attention.attn" for n in (0, 1)]


@pytest.mark.parametrize("span", [slice(0, 20), slice(5, 30)])
def test_a_one_way_pattern_leaves_a_two_way_span_as_it_is(span):
    stock, groups = tiny.model("gpt_oss", sliding_window=99), torch.full_like(TOKENS, -1)
    groups[:, span] = 0
    model = tiny.ours(stock, STREAMING, 8)
    mask = transformers.masking_utils.create_causal_mask(
        model.config, torch.empty(2, LENGTH, 0), None, None, block_sequence_ids=groups
    )
    visible, exact = tiny.streaming(LENGTH), tiny.exact(stock)
    visible[span, span] = True
    want = exact(TOKENS, attention_mask=tiny.additive(visible)).logits
    got = model(TOKENS, attention_mask=mask).logits
    assert_close(tiny.with_gradients(model, got), tiny.with_gradients(exact, want))


@torch.no_grad()
def test_paligemmas_prefix_and_vision_tower_stay_two_way():
    config = zoo.config_of("paligemma")
    config.image_token_index, config.vision_config.patch_size = 1, 8
    config.vision_config.projection_dim = 32
    tokens = torch.cat([torch.ones(2, 16, dtype=int), TOKENS], 1)
    is_suffix = (torch.arange(tokens.shape[1]) >= 30).long().expand(2, -1)
    inputs = {
        "input_ids": tokens,
        "token_type_ids": is_suffix,
        "pixel_values": torch.randn(2, 3, 32, 32),
    }
    got, dense = (zoo.build(config, x)(**inputs)[0] for x in (register("pali", STREAMING), "eager"))
    assert_close(got[:, :30], dense[:, :30])
    assert not torch.allclose(got[:, 30:], dense[:, 30:], atol=1e-2)


@pytest.mark.parametrize("options", [{"pattern": STREAMING}, {"top_blocks": 3}])
@torch.no_grad()
def test_a_decoder_that_joins_its_two_attentions_steps_as_it_reads(options):
    model = zoo.build(zoo.config_of("t5gemma2"), register("joined", block_size=8, **options))
    inputs = {"input_ids": TOKENS, "attention_mask": REAL.flip(1), "use_cache": True}
    cache = model(**inputs, decoder_input_ids=TOKENS[:, :-1]).cache
    step = model(**inputs, decoder_input_ids=TOKENS[:, -1:], cache=cache)[0]
    assert_close(step, model(**inputs, decoder_input_ids=TOKENS)[0][:, -1:])


@pytest.mark.parametrize("has_mask", [False, True])
@torch.no_grad()
def test_learned_keys_before_an_encoders_text_keep_its_pattern(has_mask):
    stock, prefix = tiny.model("bert", transformers.AutoModel), torch.randn(2, 2, 2, 4, 6, 8)

    def run(model, mask):
        cache = transformers.DynamicCache()
        for layer, (k, v) in enumerate(prefix.to(model.dtype)):
            cache.update(k, v, layer)
        return model(TOKENS, attention_mask=mask, cache=cache)[0]

    i, j = np.ogrid[6 : LENGTH + 6, : LENGTH + 6]
    got = run(
        tiny.ours(stock, "window(4, 4) | sinks(6)", 8), torch.ones(2, j.size) if has_mask else None
    )
    assert_close(got, run(tiny.exact(stock), tiny.additive((abs(i - j) <= 4) | (j < 6))))


@pytest.mark.parametrize("kind", ["dinov2", "whisper"])
@torch.no_grad()
def test_a_function_of_the_layer_counts_layers_that_have_no_index(kind):
    config = zoo.config_of(kind)
    name = register("by_layer", lambda layer: "window(3, 3)" if layer == 1 else None)
    got, dense = (zoo.build(config, x) for x in (name, "eager"))
    inputs = torch.randn(1, 3, 32, 32)
    if kind == "whisper":
        got, dense, inputs = got.encoder, dense.encoder, torch.randn(1, 80, 3000)
    got, dense = (x(inputs, output_hidden_states=True).hidden_states for x in (got, dense))
    assert_close(got[1], dense[1])
    assert not torch.allclose(got[2], dense[2], atol=1e-2)


def test_a_pickled_model_keeps_what_is_known_of_it():
    model = tiny.ours(encoder_decoder("t5"), STREAMING, 8)
    again = pickle.loads(pickle.dumps(model))
    assert torch.equal(*(x(TOKENS, decoder_input_ids=TOKENS).logits for x in (model, again)))


def test_a_model_that_was_never_surveyed_takes_its_pattern():
    stock, model = tiny.model(), tiny.model()
    model.config._attn_implementation = register("unsurveyed", STREAMING, 8)
    want = tiny.exact(stock)(TOKENS, attention_mask=tiny.additive(tiny.streaming(LENGTH)))
    assert_close(model(TOKENS).logits, want.logits)


@pytest.mark.slow
@torch.no_grad()
def test_whisper_hears_the_same_under_a_streaming_pattern():
    name = register("streaming", "window(255, 0) | sinks(4)", 16)
    got, want = (
        transformers.AutoModel.from_pretrained("openai/whisper-tiny", attn_implementation=x)
        for x in (name, "sdpa")
    )
    sound = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    assert_close(*(x(sound, decoder_input_ids=TOKENS[:1])[0] for x in (got, want)))
    assert list(sparse_in(got)) == [f"decoder.layers.{n}.self_attn" for n in range(4)]
