"""The layer under its default settings, for any backend. `trace` is that backend's compiler."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

from blocksparse import patterns
from blocksparse.keras import BlocksparseAttention
from tests.keras.layer_as_stock import LENGTH, PADS, REAL, STREAMING, X, assert_close
from tools.cases import oracle
from tools.harness.processes import ROOT

DATA = ROOT / "tests/data"


def reference(layer, x, visible):
    """One sample in float64."""
    wq, bq, wk, bk, wv, bv, wo, bo = (w.astype(float) for w in layer.get_weights())
    x = ops.convert_to_numpy(x).astype(float)
    q, k, v = (
        np.einsum("ic,chd->hid", x, w) + b[:, None] for w, b in ((wq, bq), (wk, bk), (wv, bv))
    )
    weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])) * visible[..., : len(x), : len(x)]
    return np.einsum("hid,hdc->ic", weights / weights.sum(-1, keepdims=True) @ v, wo) + bo


def left_padding_is_skipped(trace, policy, tolerance):
    layer = BlocksparseAttention(2, 4, STREAMING, max_length=LENGTH, block_size=8, dtype=policy)
    layer.build(X.shape)

    def calls(x, real):
        return layer(x, mask=real), layer(x, x, value_mask=real), layer(x, value=x, mask=real)

    results = trace(calls)(X, ops.array(REAL))
    for got in (*results, *calls(ops.convert_to_numpy(X), REAL)):
        got = ops.convert_to_numpy(ops.cast(got, "float32"))
        for sample, pad in enumerate(PADS):
            want = reference(layer, X[sample, pad:], layer.layout.to_mask())
            oracle.assert_close(got[sample, pad:], want, tolerance)


def in_each_document(layout, ids):
    """What is visible when each document has positions of its own."""
    same = ids == ids[:, None]
    positions = np.tril(same, -1).sum(1)
    return same & layout.to_mask()[0][np.ix_(positions, positions)]


class WithoutOffsets(BlocksparseAttention):
    def attend(self, q, k, v, key_mask, segment_ids, mask):
        return super().attend(q, k, v, key_mask=key_mask, segment_ids=segment_ids, mask=mask)


def an_override_meets_no_left_padding(trace):
    layer = WithoutOffsets(2, 4, STREAMING, max_length=LENGTH, block_size=8)
    layer.build(X.shape)
    ids = np.tile(np.arange(LENGTH, dtype="int32") // 40, (3, 1))
    shown = (np.random.default_rng(0).random((LENGTH, LENGTH)) < 0.7) | np.eye(LENGTH, dtype=bool)
    options = {"segment_ids": ids, "attention_mask": shown, "return_attention_scores": True}
    got, scores = trace(lambda real: layer(X, mask=real, **options))(ops.array(REAL))
    for sample, pad in enumerate(PADS):
        visible = shown[pad:, pad:] & in_each_document(layer.layout, ids[0, pad:])
        assert_close(got[sample, pad:], reference(layer, X[sample, pad:], visible))
        assert np.array_equal(
            ops.convert_to_numpy(scores[sample, 0]) > 0, np.pad(visible, (pad, 0))
        )


def a_weight_as_an_option_trains():
    class Learned(BlocksparseAttention):
        def build(self, query_shape, value_shape=None, key_shape=None):
            super().build(query_shape, value_shape, key_shape)
            shapes = {"sink_logits": (2,), "alibi_slopes": (2,), "relative_bias": (2, 5)}
            shapes |= {"scale": (), "bias": (1, 2, 1, LENGTH)}
            self.names = tuple(shapes)
            self.learned = [self.add_weight(shape, "ones") for shape in shapes.values()]

        def attend(self, q, k, v, **options):
            learned = dict(zip(self.names, self.learned, strict=True))
            return super().attend(q, k, v, **learned, **options)

    layer = Learned(2, 4, "causal", max_length=LENGTH)
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(X, X, verbose=0)
    assert all((w.numpy() != 1).any() for w in layer.learned)


class _Twice(keras.layers.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.attention = BlocksparseAttention(
            2, 4, "window(9, 9)", max_length=LENGTH, dropout=0.5, seed=1
        )
        self.wrap = wrap

    def build(self, shape):
        self.attention.build(shape)

    def call(self, x):
        def once(x):
            return x + self.attention(x, x, use_causal_mask=True, training=True)

        return self.wrap(once)(self.wrap(once)(x))


def trained_with_dropout(scope=None, wrap=lambda f: f, **compiling):
    """What two steps add to the weights."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input(X.shape[1:])
    with keras.RematScope(scope):
        block = _Twice(wrap)
    model = keras.Model(inputs, block(inputs))
    model.compile(keras.optimizers.SGD(1.0), "mse", **compiling)
    before = model.get_weights()
    for _ in range(2):
        model.train_on_batch(X, X)
    return np.concatenate(
        [(a - b).ravel() for a, b in zip(model.get_weights(), before, strict=True)]
    )


def recomputation_keeps_the_drops(**compiling):
    want = trained_with_dropout(**compiling)
    assert_close(trained_with_dropout(scope="full", **compiling), want)
    assert_close(trained_with_dropout(wrap=keras.remat, **compiling), want)


def a_recomputed_layer_trains_as_a_plain_one(policy, tolerance):
    def step(scope):
        keras.utils.set_random_seed(0)
        x, real = keras.Input(X.shape[1:]), keras.Input([LENGTH], dtype="bool")
        with keras.RematScope(scope):
            layer = BlocksparseAttention(2, 4, "full", max_length=LENGTH, dropout=0.5, dtype=policy)
            output = layer(x, x, value_mask=real, use_causal_mask=True)
        model = keras.Model([x, real], output)
        model.compile(keras.optimizers.SGD(1.0), "mse", auto_scale_loss=False)
        before = layer.value_dense.kernel.numpy().copy()
        model.train_on_batch([X, ops.array(REAL)], X)
        return layer.value_dense.kernel.numpy() - before

    oracle.assert_close(step("full"), step(None), tolerance)


def pytorchs_own_checkpoint_is_refused():
    from torch.utils.checkpoint import checkpoint

    with pytest.raises(RuntimeError, match=r"use keras\.remat"):
        trained_with_dropout(wrap=lambda f: lambda x: checkpoint(f, x, use_reentrant=False))


def _as_in_the_second_release():
    text, sizes = "causal & (window(3, 0) | sinks(2))", {"max_length": 40, "block_size": 8}
    tokens = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(9, 8, mask_zero=True)(tokens)
    outputs = [
        BlocksparseAttention(2, 4, text, dropout=0.1, activity_regularizer="l2", **sizes)(x),
        BlocksparseAttention(2, 4, text, left_padding=True, **sizes)(x, x),
        BlocksparseAttention(2, 4, "neighborhood((5, 8), 3)", **sizes)(x),
        BlocksparseAttention(2, 4, "causal", **sizes)(x[:, :5], x),
    ]
    return keras.Model(tokens, outputs)


def files_of_the_second_release(folder):
    """The first sample has left padding, and the last two layers get inputs now refused."""
    tokens, loss, *want = np.load(DATA / "model_v2_io.npz").values()
    rebuilt = _as_in_the_second_release()
    rebuilt.load_weights(DATA / "model_v2.weights.h5")
    rebuilt.save(Path(folder, "again.keras"))
    files = DATA / "model_v2.keras", Path(folder, "again.keras")
    clone_of_new = keras.models.clone_model(_as_in_the_second_release())
    clone_of_new.load_weights(DATA / "model_v2.weights.h5")
    clone_of_old = keras.models.clone_model(rebuilt)
    clone_of_old.set_weights(rebuilt.get_weights())
    for model in rebuilt, clone_of_new, clone_of_old, *map(keras.saving.load_model, files):
        assert_close([*model(tokens), sum(model.losses)], [*want, loss])

    if keras.backend.backend() != "torch":
        traced = _as_in_the_second_release()
        keras.Model(traced.input, traced.outputs[0]).predict(tokens, verbose=0)
        with pytest.raises(ValueError, match="already traced"):
            traced.load_weights(DATA / "model_v2.weights.h5")


def a_file_of_the_third_release(folder):
    """Padding inside a sample takes positions in it, and they run on through documents."""
    *inputs, whole, cached = map(ops.array, np.load(DATA / "model_v3_io.npz").values())
    model = keras.saving.load_model(DATA / "model_v3.keras")
    model.save(Path(folder, "third.keras"))
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for each in model, clone, keras.saving.load_model(Path(folder, "third.keras")):
        assert_close(each(inputs), [whole, cached])


def public_attributes(folder):
    class Own(BlocksparseAttention):
        output_dense = None  # frees the name

    own = Own(2, 4, "full", max_length=LENGTH)
    own.num_heads, own.output_dense = 2, 7
    assert own.output_dense == 7 and "output_dense" in dir(own) and "key_dense" not in dir(own)
    stock = keras.layers.MultiHeadAttention(2, 4, value_dim=3, dropout=0.25, seed=5)
    stock(X, X)
    layer = BlocksparseAttention.from_layer(stock, "full", max_length=LENGTH)
    for name in "name", "num_heads", "key_dim", "value_dim", "dropout", "use_bias", "seed":
        assert getattr(layer, name) == getattr(stock, name)
    for name in "query_dense", "key_dense", "value_dense", "output_dense":
        assert_close(getattr(layer, name).kernel, getattr(stock, name).kernel)
    for name, value in {"num_heads": 3, "use_bias": False, "key_dense": stock.key_dense}.items():
        with pytest.raises(AttributeError, match=name):
            setattr(layer, name, value)

    layer.layout, layer.dropout = patterns.causal().layout(LENGTH), 0
    want = reference(layer, X[0], np.tri(LENGTH))
    assert_close(layer(X, training=True)[0], want)
    with pytest.raises(AttributeError, match="first call"):
        layer.dropout = 0.5
    keras.Sequential([keras.Input(X.shape[1:]), layer]).save(Path(folder, "assigned.keras"))
    loaded = keras.saving.load_model(Path(folder, "assigned.keras"))
    assert_close(loaded(X, training=True)[0], want)


def everything(trace, folder):
    left_padding_is_skipped(trace, "mixed_bfloat16", 2e-2)
    an_override_meets_no_left_padding(trace)
    a_weight_as_an_option_trains()
    recomputation_keeps_the_drops()
    a_recomputed_layer_trains_as_a_plain_one("mixed_bfloat16", 2e-2)
    if keras.backend.backend() == "torch":
        pytorchs_own_checkpoint_is_refused()
    files_of_the_second_release(folder)
    a_file_of_the_third_release(folder)
    public_attributes(folder)
