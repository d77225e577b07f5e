"""The layer under a tolerance, and without a pattern."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import patterns
from blocksparse.keras import BlocksparseAttention
from tests.keras import whole_models
from tests.keras.layer_as_stock import REAL, X, assert_close
from tests.keras.layer_defaults import DATA
from tests.keras.whole_models import PEAKED, assert_within

LENGTH = PEAKED.shape[1]
CAUSAL = np.tri(LENGTH)


def layer_of(pattern=None, **options):
    stock = whole_models.attending_to_itself().layers[1]
    return BlocksparseAttention.from_layer(stock, pattern, tolerance=0.05, **options)


def test_a_model_predicts_within_it_and_trains_exactly(tmp_path):
    whole_models.a_tolerance(tmp_path)


def test_a_stored_file():
    """It is never written again."""
    assert_within(0.05, keras.saving.load_model(DATA / "tolerance_v1.keras")(PEAKED))


def test_within_a_pattern_and_packed_documents():
    layer, ids = layer_of("window(700, 700)", max_length=LENGTH), np.arange(LENGTH) // 896
    visible = patterns.window(700, 700).layout(LENGTH).to_mask()[0]
    assert_within(0.05, layer(PEAKED), visible)
    assert_within(0.05, layer(PEAKED, segment_ids=ids[None]), visible & (ids == ids[:, None]))


@pytest.mark.parametrize(("pattern", "rolling"), [(None, False), ("causal", True)])
def test_with_a_cache(pattern, rolling):
    layer, outputs = layer_of(pattern, max_length=LENGTH), []
    cache = layer.empty_cache(1, rolling)
    for new in slice(0, LENGTH - 1), slice(LENGTH - 1, LENGTH):
        output, cache = layer(
            PEAKED[:, new], use_causal_mask=True, cache=cache, cache_update_index=new.start
        )
        outputs.append(output)
    assert_within(0.05, tf.concat(outputs, 1), CAUSAL)


def test_the_scores_are_the_weights_that_were_used():
    output, scores = layer_of()(PEAKED, return_attention_scores=True)
    assert_close(scores[:, 0] @ PEAKED, output)


def test_a_gradient_outside_training_is_refused():
    layer = layer_of()
    with tf.GradientTape() as tape:
        output = layer(PEAKED)
    with pytest.raises(NotImplementedError, match="tolerance"):
        tape.gradient(output, layer.trainable_weights)


def test_it_can_be_assigned():
    layer = layer_of()
    layer.tolerance = 0
    assert_within(0, layer(PEAKED))


def test_without_a_pattern_it_equals_the_stock_layer():
    stock = keras.layers.MultiHeadAttention(2, 4)
    options = {"value_mask": REAL[:, ::-1], "use_causal_mask": True}
    want = stock(X, X, **options)
    assert_close(BlocksparseAttention.from_layer(stock)(X, X, **options), want)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BlocksparseAttention(2, 4, tolerance=1), "tolerance must be"),
        (lambda: layer_of(block_size=16), "for a pattern"),
        (lambda: layer_of().empty_cache(1), "needs the layer's max_length"),
        (lambda: layer_of(max_length=9).empty_cache(1, rolling=True), "needs a pattern"),
        (lambda: layer_of(max_length=9)(PEAKED), "max_length=9"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
