"""A text's results do not depend on its padding, or on the documents packed with it."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse.keras import BlocksparseAttention
from tests.keras import layer_positions as checks
from tests.keras.layer_as_stock import LENGTH, STREAMING, X, assert_close, by_position, dense
from tests.keras.layer_positions import IDS, REAL, SHOWN, assert_as_alone

XLA = functools.partial(tf.function, jit_compile=True)
HOLES = REAL | (np.arange(LENGTH) < 14)  # and no padding on the left


def eagerly(function):
    return function


def plain(pattern=STREAMING, **options):
    layer = BlocksparseAttention(2, 4, pattern, max_length=LENGTH, **options)
    layer.build(X.shape)
    return layer


@pytest.mark.parametrize(
    ("trace", "pattern"), [(eagerly, "window(5, 3) | sinks(2)"), (XLA, "causal & fixed(16, 2)")]
)
def test_documents_and_holes(trace, pattern):
    checks.documents_and_holes(trace, pattern)


def test_sizes_that_are_unknown():
    layer = by_position()
    specs = [
        tf.TensorSpec([None, None, 12]),
        *(tf.TensorSpec([None] * 2, x) for x in ("bool", "int64")),
    ]
    call = tf.function(lambda x, m, ids: layer(x, mask=m, segment_ids=ids), input_signature=specs)
    ids = IDS.astype("int64") * 2**40
    assert_as_alone(layer, call(X, REAL, ids), REAL, IDS)
    assert call(X[:0], REAL[:0], ids[:0]).shape == (0, LENGTH, 12)


def test_under_dense_masks_and_in_the_scores():
    checks.under_dense_masks(eagerly, return_attention_scores=True)


@pytest.mark.parametrize("rolling", [False, True])
def test_holes_in_a_cache(rolling):
    checks.holes_in_a_cache(eagerly, rolling)


def test_documents_and_a_dense_mask_in_a_cache():
    layer, outputs = by_position(max_length=LENGTH), []
    cache = layer.empty_cache(3)
    for new in slice(0, 40), slice(40, 41), slice(41, LENGTH):
        masks = {"mask": REAL[:, new], "attention_mask": SHOWN[:, new]}
        output, cache = layer(
            X[:, new],
            segment_ids=(IDS[:, new], IDS),
            cache=cache,
            cache_update_index=new.start,
            **masks,
        )
        outputs.append(output)
    assert_as_alone(layer, tf.concat(outputs, 1), REAL, IDS, SHOWN)


@pytest.mark.parametrize("rolling", [None, False, True])
def test_a_hidden_key_whose_query_is_real_keeps_its_position(rolling):
    layer, shown = by_position(), REAL[0] | (np.arange(LENGTH) == 0)
    options = {"query_mask": np.ones((1, LENGTH), bool), "value_mask": shown[None]}
    if rolling is not None:
        options |= {"cache": layer.empty_cache(1, rolling), "cache_update_index": 0}
    x = X[:1]
    got = keras.tree.flatten(layer(x, x, **options))[0]
    assert_close(got[0], dense(layer, X[0], layer.layout.to_mask()[:, :LENGTH, :LENGTH] & shown)[0])


@pytest.mark.parametrize("trace", [eagerly, XLA])
def test_a_row_that_is_only_hidden_as_a_key_has_a_result(trace):
    checks.hidden_keys(trace)


@pytest.mark.parametrize("rolling", [False, True])
@pytest.mark.parametrize("is_a_copy", [False, True])
def test_hidden_keys_keep_their_positions_in_a_cache(rolling, is_a_copy):
    layer, outputs = by_position(), []
    cache = layer.empty_cache(3, rolling)
    for new in slice(0, 2), slice(2, 31), slice(31, 33), slice(33, LENGTH):
        x, options = X[:, new], {"cache": cache, "cache_update_index": new.start}
        output, cache = layer(x + 0 if is_a_copy else x, x, value_mask=REAL[:, new], **options)
        outputs.append(output)
    for sample, pad in enumerate(REAL.argmax(1)):
        visible = layer.layout.to_mask()[:, : LENGTH - pad, : LENGTH - pad] & REAL[sample, pad:]
        want, _ = dense(layer, X[sample, pad:], visible)
        assert_close(tf.concat(outputs, 1)[sample, pad:], want)


@pytest.mark.parametrize(
    "masks",
    [
        {"query_mask": HOLES},
        {"value_mask": HOLES},
        {"query_mask": ~HOLES | (np.arange(LENGTH) < 60), "value_mask": HOLES},
    ],
)
@pytest.mark.parametrize("length", [LENGTH, None])
def test_two_tensors_of_the_same_tokens_stay_in_line(masks, length):
    """If only the keys lost their holes, a causal query would see later tokens."""
    stock, is_real = keras.layers.MultiHeadAttention(2, 4), masks.get("query_mask", HOLES | True)
    masks = {name: tf.constant(x) for name, x in masks.items()}
    want = stock(X + 1, X, use_causal_mask=True, **masks)
    layer, spec = BlocksparseAttention.from_layer(stock), tf.TensorSpec([3, length, 12])
    call = tf.function(lambda q, v: layer(q, v, use_causal_mask=True, **masks), [spec, spec])
    assert_close(call(X + 1, X)[is_real], want[is_real])


def test_two_tensors_skip_the_padding_that_both_masks_hide():
    layer = by_position()
    assert_as_alone(layer, layer(X + 0, X, query_mask=REAL, value_mask=REAL), REAL)


def test_documents_of_other_keys_than_the_queries():
    layer, q_ids, k_ids = (
        plain("window(2, 2)"),
        np.int32([[7] * 5 + [3] * 6 + [9]]),
        np.int32([[1] * 4 + [3] * 9 + [7] * 7]),
    )
    got = layer(X[:1, :12], X[1:2, :20], segment_ids=(q_ids, k_ids))
    assert_close(got[:, :5], layer(X[:1, :5], X[1:2, 13:20]))
    assert_close(got[:, 5:11], layer(X[:1, 5:11], X[1:2, 4:13]))
    assert not np.any(got[:, 11])


@pytest.mark.parametrize(
    ("trace", "shown"),
    [(tf.function, None), pytest.param(XLA, SHOWN | True, marks=pytest.mark.slow)],
)
def test_the_gradients_are_those_of_the_texts_alone(trace, shown):
    layer = plain()

    def gradients(loss):
        with tf.GradientTape() as tape:
            tape.watch(X)
            total = loss()
        return list(
            map(tf.convert_to_tensor, tape.gradient(total, [X, layer.key_dense.kernel.value]))
        )

    def packed():
        return tf.reduce_sum(layer(X, mask=REAL, segment_ids=IDS, attention_mask=shown) ** 2)

    def alone():
        texts = [X[n][REAL[n] & (IDS[n] == id_)] for n in range(3) for id_ in set(IDS[n][REAL[n]])]
        return sum(tf.reduce_sum(layer(x[None]) ** 2) for x in texts)

    assert_close(trace(lambda: gradients(packed))(), gradients(alone))


def test_samples_drop_other_weights_under_a_dense_mask():
    layer, x = plain(dropout=0.5), tf.tile(X[:1], [2, 1, 1])
    got = layer(x, segment_ids=IDS[[1, 1]], attention_mask=SHOWN[0], training=True)
    assert not np.allclose(got[0], got[1], atol=1e-3)


@pytest.mark.parametrize("options", [{"left_padding": False}, {"rules": 2}])
def test_positions_can_run_on(options):
    layer = by_position(**options)
    visible = layer.layout.to_mask()[:, :LENGTH, :LENGTH] & (IDS[1] == IDS[1, :, None])
    assert_close(layer(X, segment_ids=IDS)[1], dense(layer, X[1], visible)[0])


def test_an_attend_that_names_the_ids_keeps_the_positions():
    class Flagged(BlocksparseAttention):
        def transform_qk(self, q, k, positions):
            assert np.array_equal(positions, np.arange(LENGTH))
            return q, k

        def attend(self, q, k, v, segment_ids):
            assert np.array_equal(segment_ids, IDS)
            return super().attend(q, k, v)

    Flagged(2, 4, STREAMING, max_length=LENGTH)(X, segment_ids=IDS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"segment_ids": IDS[:, 1:]}, ValueError, r"segment_ids must be .*\[3, 70\], got"),
        ({"segment_ids": IDS / 2}, TypeError, "segment_ids must have an integer"),
        ({"mask": REAL[:1]}, ValueError, r"mask must be .*\[3, 70\], got"),
        ({"mask": REAL, "attention_mask": SHOWN[..., 1:]}, ValueError, "attention_mask"),
        ({"cache": plain(rules=2).empty_cache(3), "cache_update_index": 0}, ValueError, "rules"),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        plain()(X, **options)
