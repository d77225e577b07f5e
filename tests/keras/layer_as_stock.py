"""The layer's further arguments and its caches, for any backend. `trace` is its compiler."""

import keras
import numpy as np
import pytest
from keras import ops

from blocksparse import patterns
from blocksparse.keras import BlocksparseAttention
from tools.cases import oracle
from tools.cases.inputs import normal

LENGTH, PADS = 70, (0, 13, 26)
X = ops.array(normal(1, (3, LENGTH, 12))[0])
REAL = np.arange(LENGTH) >= np.array(PADS)[:, None]
STREAMING = "causal & (window(9, 0) | sinks(2))"
_TABLE = np.random.default_rng(2).normal(size=(4, 2 * LENGTH + 1)).astype("float32")


def assert_close(got, want):
    oracle.assert_close(*keras.tree.map_structure(ops.convert_to_numpy, [got, want]), 1e-4)


class ByPosition(BlocksparseAttention):
    """Any wrong position shows: the absolute ones in q and k, and every distance in a bias."""

    def transform_qk(self, q, k, positions):
        factor = 1 + ops.sin(ops.cast(positions, "float32"))[..., None, None] / 2
        return q * factor, k * factor

    def attend(self, q, k, v, **options):
        return super().attend(q, k, v, relative_bias=ops.array(_TABLE), **options)


def by_position(pattern=STREAMING, **options):
    options = {"block_size": 8, "max_length": 200, "num_key_value_heads": 2} | options
    layer = ByPosition(4, 8, pattern, **options)
    layer.build(X.shape)
    return layer


def dense(layer, x, visible):
    """`ByPosition` on one sample in float64: its output, and its weights."""
    wq, bq, wk, bk, wv, bv, wo, bo = (w.astype(float) for w in layer.get_weights())
    x = ops.convert_to_numpy(x).astype(float)
    i, j = np.ogrid[: len(x), : len(x)]
    q, k, v = (
        np.einsum("ic,chd->hid", x, w) + b[:, None] for w, b in ((wq, bq), (wk, bk), (wv, bv))
    )
    q, k = (a * (1 + np.sin(i) / 2) for a in (q, k))
    scores = q @ k.repeat(2, 0).swapaxes(1, 2) / np.sqrt(8) + _TABLE[:, j - i + LENGTH]
    weights = np.exp(scores) * visible[..., : len(x), : len(x)]
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hid,hdc->ic", weights @ v.repeat(2, 0), wo) + bo, weights


def in_steps(layer, trace, counts, rolling, real=None):
    def step(x, mask, cache, at):
        return layer(x, mask=mask, cache=cache, cache_update_index=at)

    step, cache, outputs, first = trace(step), layer.empty_cache(3, rolling=rolling), [], 0
    shapes = [x.shape for x in cache]
    for count in counts:
        rows = slice(first, first + count)
        mask = None if real is None else ops.array(real[:, rows])
        output, cache = step(X[:, rows], mask, cache, ops.array(first, "int32"))
        outputs.append(output)
        first += count
    assert first == LENGTH and [x.shape for x in cache] == shapes
    return ops.concatenate(outputs, axis=1)


def rolling_cache(trace, pattern=STREAMING):
    layer, visible = by_position(pattern), patterns.parse(pattern).layout(200).to_mask()
    got = in_steps(layer, trace, [7, 1, 1, 7, 23, 7, 1, 23], rolling=True)
    assert_close(got, np.stack([dense(layer, x, visible)[0] for x in X]))


def left_padding(trace, rolling):
    layer = by_position()
    # The last sample's padding outlasts two calls, and another's ends inside a short call.
    stepped = in_steps(layer, trace, [11, 4, 11, 11, 4, 11, 4, 4, 1, 4, 4, 1], rolling, REAL)
    whole = trace(lambda mask: layer(X, mask=mask))(ops.array(REAL))
    for sample, pad in enumerate(PADS):
        want, _ = dense(layer, X[sample, pad:], layer.layout.to_mask())
        assert_close([whole[sample, pad:], stepped[sample, pad:]], [want, want])


def calls_out_of_order(trace):
    layer = by_position()

    def step(cache, at):
        return layer(X[:, :1], cache=cache, cache_update_index=at)

    want, cache = step(layer.empty_cache(3, rolling=True), 0)
    assert_close(step(cache, 0)[0], want)
    with pytest.raises(ValueError, match=r"in order.*\[1, 1, 1\].*got 5"):
        step(cache, 5)
    traced = trace(step)
    for at in [1, 5, 200], [2, 6, 2]:  # the NaN stays
        output, cache = traced(cache, ops.array(at, "int32"))
        assert np.isnan(ops.convert_to_numpy(output)).all((1, 2)).tolist() == [False, True, True]


def stock_arguments(trace):
    stock = keras.layers.GroupQueryAttention(8, 4, 2, bias_initializer="random_normal")
    stock(X, X)
    layer = BlocksparseAttention.from_layer(stock, "window(20, 5)", max_length=99, block_size=16)
    mask = (np.random.default_rng(0).random((3, LENGTH, LENGTH)) < 0.6) | np.eye(LENGTH, dtype=bool)
    both = ops.array(mask & layer.layout.to_mask()[:, :LENGTH, :LENGTH])
    for causal in False, True:
        options = {"use_causal_mask": causal, "return_attention_scores": True}
        got = trace(lambda mask, o=options: layer(X, X, attention_mask=mask, **o))(ops.array(mask))
        assert_close(got, stock(X, X, attention_mask=both, **options))


def a_layer_inside_attend_trains():
    class Gated(BlocksparseAttention):
        def __init__(self):
            super().__init__(2, 4, "causal", max_length=100)
            self.gate = keras.layers.Dense(4)

        def attend(self, q, k, v, **options):
            return self.gate(super().attend(q, k, v, **options))

    model = keras.Sequential([Gated()])
    model.compile("sgd", "mse")
    model.fit(X, X, verbose=0)
    assert np.any(model.layers[0].gate.get_weights()[1] != 0)


def everything(trace):
    a_layer_inside_attend_trains()
    rolling_cache(trace)
    left_padding(trace, rolling=False)
    left_padding(trace, rolling=True)
    calls_out_of_order(trace)
    stock_arguments(trace)
