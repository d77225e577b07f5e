"""The layer in the place of Keras's own, and its rolling cache."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import patterns as P
from blocksparse.keras import BlocksparseAttention
from tests.keras import layer_as_stock as checks
from tests.keras.layer_as_stock import (
    LENGTH,
    REAL,
    STREAMING,
    X,
    assert_close,
    by_position,
    dense,
)

XLA = functools.partial(tf.function, jit_compile=True)
MHA = keras.layers.MultiHeadAttention


def eagerly(function):
    return function


def built(layer, *shapes):
    layer.build(*(shapes or (X.shape, X.shape)))
    return layer


@pytest.mark.parametrize(
    "pattern",
    [
        STREAMING,
        "causal",
        "causal & fixed(24, 3)",
        "causal & per_head(window(3, 0), window(17, 0), block_diagonal(16), strided(30))",
    ],
)
def test_a_rolling_cache_gives_what_the_whole_text_does(pattern):
    checks.rolling_cache(eagerly, pattern)


def test_a_rolling_cache_under_xla():
    checks.rolling_cache(XLA)


def test_a_rolling_cache_with_sizes_that_are_unknown():
    def trace(step):
        cache = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in layer.empty_cache(1, True)]
        x, mask = tf.TensorSpec([None, None, 12]), tf.TensorSpec([None, None], tf.bool)
        return tf.function(
            step, input_signature=[x, mask, tuple(cache), tf.TensorSpec([], tf.int32)]
        )

    layer = by_position()
    got = checks.in_steps(layer, trace, [20, 1, 8, 40, 1], True, REAL)
    assert_close(got[2, 26:], dense(layer, X[2, 26:], layer.layout.to_mask())[0])


def test_a_rolling_cache_does_not_grow_with_max_length():
    short, long = (by_position(max_length=n).empty_cache(2, rolling=True) for n in (100, 10**5))
    assert [x.shape for x in short] == [x.shape for x in long] and short[0].shape[1] <= 40


@pytest.mark.parametrize("rolling", [False, True])
def test_left_padding(rolling):
    checks.left_padding(eagerly, rolling)


def test_left_padding_of_other_keys_than_the_queries():
    layer = BlocksparseAttention(2, 4, "window(3, 3)", max_length=LENGTH)
    got = layer(X[:, :40], X, query_mask=REAL[::-1, :40], value_mask=REAL)
    assert_close(got[:1, 26:], layer(X[:1, 26:40], X[:1]))
    assert_close(layer(X[:, :40], X, value_mask=REAL)[2:], layer(X[2:, :40], X[2:, 26:]))
    assert_close(layer(X, X, value_mask=REAL)[2:, 26:], layer(X[2:, 26:]))
    with pytest.raises(ValueError, match="pass query_mask too"):
        layer(X + 1, X, value_mask=REAL)
    traced = tf.function(lambda real: layer(X + 1, X, value_mask=real))(tf.constant(REAL))
    assert_close(traced[:1], layer(X[:1] + 1, X[:1]))
    assert np.isnan(traced[1:]).all()


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (5, 1)])
def test_both_caches_take_other_numbers_of_queries_than_keys(queries, keys):
    layer = BlocksparseAttention(2, 4, "full", max_length=16, left_padding=True)
    got, _ = layer(
        X[:, :queries], X[:, :keys], cache=layer.empty_cache(3, True), cache_update_index=0
    )
    assert_close(got, layer(X[:, :queries], X[:, :keys]))


def test_a_mask_that_is_given_counts_beside_the_one_that_the_input_carries():
    layer, tokens = BlocksparseAttention(2, 4, "full", max_length=LENGTH), REAL.astype("int32")
    x = keras.layers.Embedding(2, 12, mask_zero=True)(tokens)
    assert_close(layer(x, mask=REAL[::-1]), layer(np.array(x), mask=REAL & REAL[::-1]))


def test_frozen_weights_stay_frozen():
    stock = built(MHA(2, 4))
    stock._key_dense.trainable = False
    assert len(_copy(stock).trainable_weights) == 6
    stock.trainable = False
    layer = _copy(stock)
    assert not any(w.trainable for w in layer.weights)
    assert not any(w.trainable for w in built(layer.from_config(layer.get_config())).weights)


def test_calls_out_of_order():
    checks.calls_out_of_order(tf.function)


@pytest.mark.parametrize("trace", [eagerly, XLA])
def test_the_arguments_of_stock_layers(trace):
    checks.stock_arguments(trace)


@pytest.mark.parametrize("shape", [(30, 45), (3, 1, 45), (3, 30, 1), (1, 2, 30, 45)])
def test_each_shape_of_attention_mask(shape):
    query, value = X[:, :30], X[:, :45, :7]
    stock = built(MHA(2, 4, value_dim=3, output_shape=(2, 5)), query.shape, value.shape)
    layer = BlocksparseAttention.from_layer(stock, "full", max_length=45)
    options = {"attention_mask": np.random.default_rng(0).random(shape) < 0.7}
    options["return_attention_scores"] = True
    assert_close(layer(query, value, **options), stock(query, value, **options))


def test_an_override_of_attend_gets_the_causal_mask_and_shows_in_the_scores():
    layer = by_position("window(9, 9)", dropout=0.5)
    want = dense(layer, X[0], np.tril(layer.layout.to_mask()))
    options = {"use_causal_mask": True, "return_attention_scores": True}
    assert_close(layer(X[:1], **options), (want[0][None], want[1][None]))
    assert_close(layer(X[:1], **options, training=True)[1][0], want[1])  # before dropout
    _, cache = layer(X[:1, :50], cache=layer.empty_cache(1), cache_update_index=0)
    output, scores, _ = layer(X[:1, 50:], cache=cache, cache_update_index=50, **options)
    assert_close([output[0], scores[0, ..., :LENGTH]], [want[0][50:], want[1][:, 50:]])


def test_scores_of_an_unknown_length_in_a_functional_model():
    stock, inputs = built(MHA(2, 4)), keras.Input([None, 12])
    layer = BlocksparseAttention.from_layer(stock, "causal", max_length=300)
    model = keras.Model(inputs, layer(inputs, inputs, return_attention_scores=True))
    assert model.output_shape[1] == (None, 2, None, None)
    x = tf.tile(X, [1, 4, 1])
    got = tf.function(model, input_signature=[tf.TensorSpec([None, None, 12])])(x)
    assert_close(got, stock(x, x, use_causal_mask=True, return_attention_scores=True))


def test_from_layer_keeps_the_window_regularizers_and_constraints():
    extras = {
        "kernel_regularizer": "l2",
        "bias_regularizer": "l1",
        "kernel_constraint": "unit_norm",
    }
    stock = built(MHA(2, 4, sliding_window=6, bias_initializer="ones", dropout=0.1, **extras))
    layer = BlocksparseAttention.from_layer(stock, "full", max_length=LENGTH)
    assert_close(layer(X), stock(X, X))
    again = built(BlocksparseAttention.from_config(layer.get_config()))
    again.set_weights(layer.get_weights())
    assert_close(sum(again.losses), sum(stock.losses))
    assert [type(w.constraint) for w in again.weights] == [
        type(w.constraint) for w in stock.weights
    ]
    assert again.get_config()["dropout"] == 0.1


@pytest.mark.parametrize("pattern", ["causal & strided(16)", P.from_function(np.greater_equal)])
def test_reorder_and_left_padding_are_stored(pattern, tmp_path):
    options = {"max_length": 1024, "block_size": 16, "reorder": True, "left_padding": True}
    layer, inputs = BlocksparseAttention(2, 4, pattern, **options), keras.Input([None, 12])
    keras.Model(inputs, layer(inputs)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras").layers[1]
    assert loaded.layout.num_computed == layer.layout.num_computed
    assert_close(loaded(X, mask=REAL)[2:, 26:], layer(X[2:, 26:]))


def test_one_tensor_given_twice_leaves_the_op_free_to_reorder():
    class Noting(BlocksparseAttention):
        def attend(self, q, k, v, **options):
            assert not options and self.layout.num_computed < 2 * self.layout.num_visible
            return super().attend(q, k, v)

    Noting(2, 4, "strided(16)", max_length=1024, block_size=16, reorder=True)(X, X + 0)


def _rolling(layer=None, at=0, **options):
    cache = (layer or by_position()).empty_cache(3, rolling=True)
    return by_position()(X, cache=cache, cache_update_index=at, **options)


def _copy(layer, **options):
    return BlocksparseAttention.from_layer(layer, "full", max_length=8, **options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: _rolling(at=131), ValueError, "0 to 130"),
        (lambda: _rolling(by_position("causal")), ValueError, "this layer's empty_cache"),
        (
            lambda: _rolling(attention_mask=np.ones((1, 1), bool)),
            ValueError,
            "attention_mask.*roll",
        ),
        (lambda: _rolling(return_attention_scores=True), ValueError, "scores.*rolling"),
        (lambda: by_position()(X, attention_mask=-np.eye(LENGTH)), ValueError, "additive"),
        (lambda: by_position()(X, attention_mask=np.ones(LENGTH)), ValueError, "attention_mask"),
        (lambda: by_position(P.causal().layout(200, None, 8), reorder=True), ValueError, "reorder"),
        (lambda: _copy(MHA(2, 4)), ValueError, "must be built"),
        (lambda: _copy(keras.layers.Dense(2)), TypeError, "got Dense"),
        (lambda: _copy(built(MHA(2, 4, use_gate=True))), ValueError, "use_gate"),
        (lambda: _copy(built(MHA(2, 4), (1, 2, 3, 4), (1, 2, 3, 4))), ValueError, "axis 1"),
        (lambda: _copy(built(MHA(2, 4)), use_bias=False), ValueError, "shapes"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
