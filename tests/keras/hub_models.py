"""KerasHub's models under `sparsify`. test_hub.py runs this file where KerasHub is installed."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
from keras import ops
from keras_hub import layers, models

from blocksparse import patterns
from blocksparse.keras import BlocksparseAttention, sparsify
from tests.keras.layer_as_stock import assert_close

LENGTH, PATTERN = 24, "window(3, 3) | sinks(1)"
SIZES = {"num_layers": 2, "num_heads": 2, "hidden_dim": 16}
TEXT = SIZES | {"vocabulary_size": 50, "intermediate_dim": 16, "max_sequence_length": LENGTH}
TOKENS = np.random.default_rng(0).integers(1, 50, (2, LENGTH), "int32")
REAL = np.arange(LENGTH) < [[LENGTH], [17]]
PAD = 9
LEFT_PADDED = np.arange(LENGTH) >= [[0], [PAD]]
STATES = np.random.default_rng(0).normal(size=(2, LENGTH, 8)).astype("float32")


def with_large_weights(model):
    """So that what a query sees shows in the result."""
    random = np.random.default_rng(0)
    model.set_weights([w + random.normal(0, 0.3, w.shape) for w in model.get_weights()])
    return model


@contextlib.contextmanager
def masked_by_the_pattern(pad=0):
    """Keras's own attention, with the pattern as a dense mask that starts after `pad` rows."""
    own = keras.layers.MultiHeadAttention._compute_attention

    def masked(self, query, key, value, attention_mask=None, *args, **kwargs):
        visible = patterns.parse(PATTERN).layout(query.shape[1] - pad).to_mask()
        visible = ops.array(np.pad(visible, [(0, 0), (pad, 0), (pad, 0)]))
        if attention_mask is not None:
            visible = ops.logical_and(visible, ops.cast(attention_mask, "bool"))
        return own(self, query, key, value, visible, *args, **kwargs)

    with mock.patch.object(keras.layers.MultiHeadAttention, "_compute_attention", masked):
        yield


def sparse_and_loaded(model, inputs, folder):
    with masked_by_the_pattern():
        want = model(inputs)
    assert not np.allclose(*map(ops.convert_to_numpy, (model(inputs), want)), atol=1e-2)
    sparsify(model, PATTERN, max_length=LENGTH, block_size=8).save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras")
    for each in model, loaded:
        assert sum(isinstance(x, BlocksparseAttention) for x in each._flatten_layers()) == 2
        assert_close(each(inputs), want)
    return loaded


def test_bert(tmp_path):
    model = with_large_weights(models.BertTextClassifier(models.BertBackbone(**TEXT), 3))
    inputs = {"token_ids": TOKENS, "padding_mask": REAL, "segment_ids": 0 * TOKENS}
    loaded = sparse_and_loaded(model, inputs, tmp_path)
    assert isinstance(loaded, models.BertTextClassifier)
    before = loaded.backbone.transformer_layers[0].get_weights()[0]
    loaded.train_on_batch(inputs, np.int32([0, 2]))
    assert (loaded.backbone.transformer_layers[0].get_weights()[0] != before).any()


def test_gpt2_generates(tmp_path):
    model = with_large_weights(models.GPT2CausalLM(models.GPT2Backbone(**TEXT)))
    model.compile(sampler="greedy")
    prompt = {"token_ids": TOKENS, "padding_mask": np.arange(LENGTH) < [[9], [14]]}
    dense = model.generate(prompt, stop_token_ids=None)["token_ids"]
    everything = {"token_ids": TOKENS, "padding_mask": np.ones_like(REAL)}
    loaded = sparse_and_loaded(model, everything, tmp_path)
    loaded.compile(sampler="greedy")
    for each in model, loaded:
        text = each.generate(prompt, stop_token_ids=None)["token_ids"]
        best = ops.convert_to_numpy(each(everything | {"token_ids": text})).argmax(-1)
        is_new = ~prompt["padding_mask"][:, 1:]
        assert np.array_equal(text[:, 1:][is_new], best[:, :-1][is_new])
        assert not np.array_equal(text, dense)


@pytest.mark.parametrize("name", ["BertBackbone", "GPT2Backbone"])
def test_the_pattern_starts_after_left_padding(name):
    """These models' position embeddings count the padding, so the reference is padded too."""
    model = with_large_weights(getattr(models, name)(**TEXT))
    given = {"token_ids": TOKENS, "padding_mask": LEFT_PADDED, "segment_ids": 0 * TOKENS}
    inputs = {name: given[name] for name in model.input}

    def states(outputs):
        return ops.convert_to_numpy(keras.tree.flatten(outputs)[-1])[1, PAD:]

    with masked_by_the_pattern(PAD):
        want = states(model(inputs))
    sparsify(model, PATTERN, max_length=LENGTH, block_size=8)
    assert_close([states(model(inputs)), states(model.predict(inputs, verbose=0))], [want, want])


def sparse_decoder(**masks):
    """With Keras's own results for the two texts alone, under `masks` for their lengths."""
    x, decoder = keras.Input([None, 8]), layers.TransformerDecoder(8, 2)
    model = with_large_weights(keras.Model(x, decoder(x)))
    with masked_by_the_pattern():
        alone = [
            decoder(text, **{name: m[:, pad:, pad:] for name, m in masks.items()})[0]
            for pad, text in ((0, STATES[:1]), (PAD, STATES[1:, PAD:]))
        ]
    sparsify(model, PATTERN, max_length=LENGTH, block_size=8)
    return decoder, alone


def in_steps(decoder, ends, mask):
    cache, outputs = ops.zeros((2, 2, LENGTH, 2, 4)), []
    for first, end in zip([0, *ends], ends, strict=False):
        output, cache = decoder(
            STATES[:, first:end],
            decoder_attention_mask=mask[:, first:end],
            self_attention_cache=cache,
            self_attention_cache_update_index=first,
        )
        outputs.append(output)
    return ops.concatenate(outputs, axis=1)


@pytest.mark.parametrize("window", [LENGTH, 3])
def test_a_left_padded_text_is_decoded_as_it_is_alone(window):
    """In a step, a window hides the first keys too, but they are no padding."""
    shown = ~np.tri(LENGTH, k=-window, dtype=bool)[None]
    decoder, alone = sparse_decoder(decoder_attention_mask=shown)
    whole = decoder(STATES, decoder_padding_mask=LEFT_PADDED, decoder_attention_mask=shown)
    stepped = in_steps(decoder, [4, 5, 15, 16, LENGTH], LEFT_PADDED[:, None] & shown)
    for got in whole, stepped:
        assert_close([got[0], got[1, PAD:]], alone)


def test_padding_that_the_cache_cannot_follow_is_refused():
    decoder, _ = sparse_decoder()
    real = LEFT_PADDED | (np.arange(LENGTH) < 2)
    with pytest.raises(ValueError, match="between real tokens"):
        in_steps(decoder, [5, 12], real[:, :, None] & real[:, None])
    in_the_prompt_only = LEFT_PADDED[:, None] | (np.arange(LENGTH) >= 12)[:, None]
    with pytest.raises(ValueError, match="this call shows it"):
        in_steps(decoder, [12, 13], in_the_prompt_only)


def test_vit_and_its_backbone_alone(tmp_path):
    backbone = models.ViTBackbone((16, 16, 3), (4, 4), mlp_dim=16, **SIZES)
    model = with_large_weights(models.ViTImageClassifier(backbone, 3))
    images = np.random.default_rng(0).normal(size=(2, 16, 16, 3)).astype("float32")
    sparse_and_loaded(model, images, tmp_path)
    with pytest.raises(NotImplementedError, match=r"use model\.save"):
        model.save_to_preset(tmp_path / "preset")
    backbone.save(tmp_path / "backbone.keras")
    assert_close(keras.saving.load_model(tmp_path / "backbone.keras")(images), backbone(images))


def test_a_decoder_keeps_its_cross_attention_and_takes_a_symbolic_cache():
    x, memory = keras.Input([LENGTH, 8]), keras.Input([5, 8])
    decoder = layers.TransformerDecoder(8, 2)
    sparsify(keras.Model([x, memory], decoder(x, memory)), PATTERN, max_length=LENGTH)
    assert type(decoder._cross_attention_layer) is layers.CachedMultiHeadAttention
    step, cache = keras.Input([1, 8]), keras.Input([2, LENGTH, 2, 4])
    results = decoder._self_attention_layer(
        step, step, cache=cache, cache_update_index=3, return_attention_scores=True
    )
    assert [x.shape[1:] for x in results] == [(1, 8), (2, 1, LENGTH), cache.shape[1:]]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: models.LlamaBackbone(50, 1, 2, 16, 16, 1), "LlamaAttention"),
        (lambda: models.WhisperBackbone(50, 1, 2, 16, 16), "WhisperCachedMultiHeadAttention"),
    ],
)
def test_other_attention_is_refused_by_name(make, name):
    with pytest.raises(ValueError, match=f"is KerasHub's {name},"):
        sparsify(make(), PATTERN, max_length=LENGTH)
