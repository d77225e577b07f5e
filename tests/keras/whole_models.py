"""Models for `sparsify`, on any backend. Each has a dense form, masked by the pattern."""

from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from blocksparse import patterns
from blocksparse.keras import BlocksparseAttention, sparsify
from tests.keras.layer_as_stock import assert_close
from tools.cases.inputs import normal

PATTERN, LENGTH = "window(3, 2) | sinks(1)", 24
VISIBLE = patterns.parse(PATTERN).layout(LENGTH).to_mask()
INPUTS = list(map(ops.array, normal(0, (2, LENGTH, 8), (2, 5, 8))))


@keras.saving.register_keras_serializable("tests")
class Block(layers.Layer):
    """Makes one layer at once and two when it is built, and leaves their building to Keras."""

    def __init__(self, masked=False, **options):
        super().__init__(**options)
        self.options = lambda: {"attention_mask": ops.array(VISIBLE)} if masked else {}
        self.first = layers.MultiHeadAttention(2, 4, dropout=0.1, name="own")

    def build(self, x_shape):
        self.later = {"own": layers.GroupQueryAttention(4, 2, 1, name="grouped")}
        self.cross = layers.MultiHeadAttention(2, 4, name="cross")

    def call(self, x, memory):
        x = x + self.first(x, x, **self.options())
        x = x + self.later["own"](query=x, value=x, use_causal_mask=True, **self.options())
        return x + self.cross(x, memory)


@keras.saving.register_keras_serializable("tests")
class Stack(layers.Layer):
    def __init__(self, masked=False, **options):
        super().__init__(**options)
        self.masked = masked

    def build(self, x_shape):
        self.block = Block(self.masked, name="block")

    def call(self, x, memory):
        return self.block(x, memory)


def nested(masked=False):
    def attending(x):
        mask = ops.array(VISIBLE) if masked else None
        return layers.MultiHeadAttention(2, 4, name="plain")(x, x, attention_mask=mask)

    x, memory, inner = (keras.Input([n, 8]) for n in (LENGTH, 5, LENGTH))
    wrapped = keras.Sequential([keras.Model(inner, attending(inner), name="inner")], name="outer")
    return keras.Model([x, memory], Stack(masked, name="stack")(wrapped(x), memory))


def masked_like(model):
    reference = nested(masked=True)
    reference.set_weights(model.get_weights())
    return reference


def sparse_names(model):
    found = [x for x in model._flatten_layers() if isinstance(x, BlocksparseAttention)]
    return sorted(x.name for x in found)


# Long enough for a tolerance to leave keys out, and large enough for most to be light.
PEAKED = ops.array(1.5 * normal(0, (1, 64, 16))[0].repeat(16, 1))


def attending_to_itself():
    """Each key is its query, and the output is that of the attention."""
    x, layer = keras.Input([None, 16]), layers.MultiHeadAttention(1, 16, use_bias=False)
    model = keras.Model(x, layer(x, x))
    model.set_weights([np.eye(16).reshape(w.shape) for w in model.weights])
    return model


def assert_within(tolerance, got, visible=True):
    """Of that model in float64. Something must have been left out."""
    x = ops.convert_to_numpy(PEAKED)[0].astype(float)
    weights = np.exp(x @ x.T / 4) * visible
    exact = weights @ x / weights.sum(1, keepdims=True)
    error = abs(ops.convert_to_numpy(got)[0] - exact).max()
    assert 1e-3 < error <= 2 * tolerance * abs(x).max() if tolerance else error < 1e-4


def a_tolerance(folder):
    model = sparsify(attending_to_itself(), tolerance=0.05)
    model.save(Path(folder, "tolerance.keras"))
    for each in model, keras.saving.load_model(Path(folder, "tolerance.keras")):
        assert_within(0.05, each.predict(PEAKED, verbose=0))
        assert_within(0, each(PEAKED, training=True))
    model.compile("sgd", "mse")
    model.train_on_batch(PEAKED, 0 * PEAKED)
    assert model.get_weights()[2][0, 0, 0] < 1


def a_nested_model(folder):
    model = nested()
    model.compile("sgd", "mse")
    dense, want = model.predict(INPUTS, verbose=0), masked_like(model)(INPUTS)
    weights = list(map(id, model.variables))
    assert sparsify(model, PATTERN, max_length=LENGTH, block_size=8) is model
    assert sparse_names(model) == ["grouped", "own", "plain"]
    assert list(map(id, model.variables)) == weights
    assert not np.allclose(dense, ops.convert_to_numpy(want), atol=1e-2)
    assert_close(model.predict(INPUTS, verbose=0), want)

    before = model.get_weights()
    model.train_on_batch(INPUTS, INPUTS[0])
    assert all(
        (a != b).any() for a, b in zip(before, model.get_weights(), strict=True) if a.ndim > 2
    )
    model.save(Path(folder, "sparse.keras"))
    loaded = keras.saving.load_model(Path(folder, "sparse.keras"))
    assert sparse_names(loaded) == sparse_names(model)
    assert_close(loaded(INPUTS), masked_like(model)(INPUTS))
