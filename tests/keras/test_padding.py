"""Padding that only `attention_mask` marks takes no positions, and other masks move no token."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse._keras.documents import Documents
from blocksparse.keras import BlocksparseAttention, sparsify
from tests.keras import layer_padding as checks
from tests.keras.layer_as_stock import LENGTH, PADS, REAL, X, assert_close, by_position, dense
from tests.keras.layer_padding import CAUSAL, TWO_WAY, WITH_HOLES, both_ways
from tests.keras.layer_positions import IDS, assert_as_alone

XLA = functools.partial(tf.function, jit_compile=True)
PATTERN = "window(2, 5) | sinks(2)"


def eagerly(function):
    return function


def for_any_shapes(function):
    specs = [tf.TensorSpec([None, None, 12])] * 2 + [tf.TensorSpec([None] * 3, "bool")]
    return tf.function(function, specs)


@pytest.fixture(scope="module")
def stock():
    layer = keras.layers.MultiHeadAttention(2, 4)
    layer.build(X.shape, X.shape)
    return layer


@pytest.fixture(scope="module")
def sparse(stock):
    return BlocksparseAttention.from_layer(stock, PATTERN, max_length=LENGTH)


def of_keras(stock, sparse, query, value, shown=True):
    """Keras's own result for one sample, with the pattern as a mask."""
    mask = sparse.layout.to_mask()[:, : len(query), : len(value)] & shown
    return stock(query[None], value[None], attention_mask=mask)[0]


@pytest.mark.parametrize("trace", [eagerly, XLA])
def test_without_a_cache(trace):
    checks.without_a_cache(trace)


@pytest.mark.parametrize("trace", [eagerly, tf.function])
def test_with_a_cache(trace):
    checks.with_a_cache(trace)


def test_a_mask_that_is_broadcast():
    layer = by_position(TWO_WAY)
    traced = for_any_shapes(lambda x, _, shown: layer(x, attention_mask=shown))
    for call in traced, lambda x, _, shown: layer(x, attention_mask=shown):
        for real in REAL, REAL[1:2], REAL[:1]:
            assert_as_alone(layer, call(X, X, real[:, None]), real)
        assert_as_alone(layer, call(X, X, both_ways(WITH_HOLES[:1])), WITH_HOLES[:1])


def test_a_key_that_is_only_hidden_has_a_result_and_after_the_start_a_position():
    layer = by_position(TWO_WAY)
    got, visible = layer(X, attention_mask=WITH_HOLES[:, None]), layer.layout.to_mask()
    for sample, pad in enumerate(WITH_HOLES.argmax(1)):
        real, length = WITH_HOLES[sample], LENGTH - pad
        by_rows, _ = dense(layer, X[sample], visible[:, :LENGTH, :LENGTH] & real)
        alone, _ = dense(layer, X[sample, pad:], visible[:, :length, :length] & real[pad:])
        assert_close(got[sample], np.concatenate([by_rows[:pad], alone]))


def test_beside_documents_and_a_mask_of_the_queries():
    layer = by_position(TWO_WAY)
    assert_as_alone(layer, layer(X, attention_mask=REAL[:, None], segment_ids=IDS), REAL, IDS)
    with pytest.warns(UserWarning, match="hides no keys"):
        got = layer(X, X, attention_mask=WITH_HOLES[:, None], query_mask=WITH_HOLES)
    assert_as_alone(layer, got, WITH_HOLES)


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {"value_mask": REAL | True}),
        ({"left_padding": False}, {}),
        ({"rules": 1, "left_padding": True}, {}),
        ({"rules": 2}, {}),
    ],
)
def test_when_the_mask_only_hides_keys(options, masks):
    layer = by_position(TWO_WAY, **options)
    want, _ = dense(layer, X[1], layer.layout.to_mask()[:, :LENGTH, :LENGTH] & REAL[1])
    assert_close(layer(X, X, attention_mask=REAL[:, None], **masks)[1], want)


def test_holes_in_a_cache_and_steps_without_a_mask():
    layer = by_position(max_length=LENGTH)
    real = WITH_HOLES | (np.arange(LENGTH) >= 60)
    options = {"attention_mask": both_ways(real)[:, :60], "cache": layer.empty_cache(3)}
    prompt, cache = layer(X[:, :60], cache_update_index=0, **options)
    rest, _ = layer(X[:, 60:], cache=cache, cache_update_index=60)
    assert_as_alone(layer, tf.concat([prompt, rest], 1), real)


def test_a_strictly_causal_mask_is_refused_only_if_the_first_token_comes_alone():
    """That token then looks like padding."""
    layer, mask = by_position(max_length=LENGTH), np.stack([CAUSAL, np.tril(CAUSAL, -1), CAUSAL])
    cache, in_steps = layer.empty_cache(3), checks.stepper(layer, eagerly)
    with pytest.raises(ValueError, match="this call shows it"):
        in_steps(cache, mask, [1, 2])
    got = checks.stepper(layer, tf.function)(cache, mask, [1, 2, 3])
    assert np.isnan(got[:, 1:]).all((1, 2)).tolist() == [False, True, False]
    visible = layer.layout.to_mask()[:, :LENGTH, :LENGTH] & mask[1]
    visible[:, 0, 0] = True  # only so that the reference does not divide by 0
    assert_close(in_steps(cache, mask, [17, 18])[1, 1:], dense(layer, X[1], visible)[0][1:18])


@pytest.mark.parametrize("trace", [eagerly, for_any_shapes])
def test_two_tensors(stock, sparse, trace):
    call = trace(lambda query, value, shown: sparse(query, value, attention_mask=shown))
    want, other = functools.partial(of_keras, stock, sparse), X[::-1]

    of_keys = call(other[:, :30], X, REAL[:, None])
    of_both = call(other[:, :30], X, REAL[::-1, :30, None] & REAL[:, None])
    strict = call(other, X, REAL[:, None] & np.tril(CAUSAL, -1))
    with_holes = call(other, X, both_ways(WITH_HOLES))
    for n, (pad, q_pad, real) in enumerate(zip(PADS, PADS[::-1], WITH_HOLES, strict=True)):
        assert_close(of_keys[n], want(other[n, :30], X[n, pad:]))
        assert_close(of_both[n, q_pad:], want(other[n, q_pad:30], X[n, pad:]))
        shown = np.tril(CAUSAL, -1)[pad:, pad:]
        assert_close(strict[n, pad + 1 :], want(other[n, pad:], X[n, pad:], shown)[1:])
        assert_close(with_holes[n][real], want(other[n][real], X[n][real]))


def test_what_leaves_the_queries_padding_open_is_refused(stock, sparse):
    def call(query, value, shown, **masks):
        return sparse(query, value, attention_mask=shown, **masks)

    with pytest.raises(ValueError, match="pass query_mask and value_mask"):
        call(X + 1, X, REAL[:, None])
    got = tf.function(call)(X + 1, X, tf.constant(REAL[:, None]))
    assert np.isnan(got).all((1, 2)).tolist() == [False, True, True]
    got = call(X + 1, X, REAL[:, None], query_mask=REAL)
    assert_close(got[2, 26:], of_keras(stock, sparse, X[2, 26:] + 1, X[2, 26:]))
    options = {"cache": sparse.empty_cache(3), "cache_update_index": 0}
    with pytest.raises(ValueError, match="with a cache and other queries"):
        call(X[:, :1], X, REAL[:, None], **options)


def test_causal_queries_with_a_mask_of_their_own_and_no_pattern(stock):
    layer = BlocksparseAttention.from_layer(stock, max_length=LENGTH)
    options = {"query_mask": REAL, "attention_mask": REAL[:, None], "use_causal_mask": True}
    got = layer(X + 1, X, **options)
    for n, pad in enumerate(PADS):
        text = X[n : n + 1, pad:]
        assert_close(got[n, pad:], stock(text + 1, text, use_causal_mask=True)[0])
    options |= {"query_mask": REAL[:, :30], "cache": layer.empty_cache(3), "cache_update_index": 0}
    with pytest.raises(ValueError, match="with a cache and other queries"):
        layer(X[:, :30], X, **options)


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("keys", [None, REAL[::-1]], ids=["all keys", "other padding"])
def test_a_cache_under_a_trace_that_does_not_know_two_lengths_to_be_equal(stock, rolling, keys):
    layer = BlocksparseAttention.from_layer(stock, "window(5, 0)", max_length=LENGTH)

    def call(query, value, shown):
        options = {"cache": layer.empty_cache(3, rolling), "cache_update_index": 0}
        return layer(query, value, query_mask=shown[:, 0], value_mask=keys, **options)[0]

    want = of_keras(stock, layer, X[2] + 1, X[2])[26:]
    for each in call, for_any_shapes(call):
        assert_close(each(X + 1, X, REAL[:, None])[2, 26:], want)


def test_such_a_trace_gives_nan_and_no_other_positions_for_holes_in_attention_mask(stock):
    layer = BlocksparseAttention.from_layer(stock, "window(5, 0)", max_length=LENGTH)
    real = np.ones((3, LENGTH), bool)
    real[1, 7:10] = False

    def call(query, value, shown):
        options = {"cache": layer.empty_cache(3), "cache_update_index": 0}
        return layer(query, value, attention_mask=shown, **options)[0]

    inputs = X + 1, X, real[:, None] & real[..., None]
    want, got = np.asarray(call(*inputs)), np.asarray(for_any_shapes(call)(*inputs))
    text = np.asarray(X)[1, real[1]]
    assert_close(want[1, real[1]], of_keras(stock, layer, text + 1, text))
    assert_close(got[::2], want[::2])
    assert np.isnan(got[1]).all()


def test_autograph_has_nothing_to_warn_of_in_packed_documents():
    tf.autograph.to_graph(Documents.attend)


def test_a_converted_model_has_the_gradients_of_the_texts_alone(sparse):
    x, shown = keras.Input([None, 12]), keras.Input([1, None], dtype="bool")
    stock = keras.layers.MultiHeadAttention(2, 4)
    model = keras.Model([x, shown], stock(x, x, attention_mask=shown))

    def gradients(loss):
        with tf.GradientTape() as tape:
            total = loss()
        return tape.gradient(total, [stock.query_dense.kernel, stock.value_dense.kernel])

    def alone():
        texts = [X[n, pad:] for n, pad in enumerate(PADS)]
        return sum(tf.reduce_sum(of_keras(stock, sparse, x, x) ** 2) for x in texts)

    def padded(shown):
        return gradients(lambda: tf.reduce_sum(model([X, shown])[REAL] ** 2))

    want = gradients(alone)
    sparsify(model, PATTERN, max_length=LENGTH)
    assert_close(tf.function(padded)(tf.constant(REAL[:, None])), want)
