"""One test for each thing that we use of Keras beyond its documented interface."""

import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from blocksparse._keras import private

X = np.ones((1, 3, 4), "float32")


class Noting(keras.layers.Layer):
    """Keeps what `note` returns in each call."""

    def __init__(self, note, **options):
        super().__init__(**options)
        self.note, self.weight = lambda: self.notes.append(note(self)), self.add_weight(())
        self.notes = []

    def call(self, x):
        self.note()
        return x + 0


def test_in_symbolic_scope():
    layer = Noting(lambda _: private.only_finds_shapes())
    layer(keras.Input([4]))
    assert layer.notes[-1]
    layer(X)
    assert not layer.notes[-1]


def test_get_and_set_keras_mask():
    masked = keras.layers.Masking()(X * np.float32([[1], [0], [0]]))
    plain = ops.array(X * np.float32([[1], [5], [5]]))
    private.copy_mask(masked, plain)
    assert np.array_equal(keras.layers.GlobalAveragePooling1D()(plain), np.ones((1, 4)))


def test_autocast_scope():
    scopes = []
    layer = Noting(lambda _: scopes.append(private.casting_weights_as_now()), dtype="mixed_float16")
    layer(X)
    assert layer.weight.dtype == "float32"
    with scopes[-1]():
        assert layer.weight.dtype == "float16"


@pytest.fixture
def recomputed():
    functions, originals = [], []

    def noting(remat):
        originals.append(remat)
        return lambda function: functions.append(function) or remat(function)

    private.wrap_remat(noting)
    yield functions
    private.wrap_remat(lambda _: originals[0])


def test_the_backends_remat(recomputed):
    keras.remat(ops.sin)
    assert recomputed == [ops.sin]


def test_remat_mode_and_rematerialized_call(recomputed):
    class Asked(keras.layers.ReLU):
        def rematerialized_call(self, *args, **kwargs):
            asked.append(self)
            return super().rematerialized_call(*args, **kwargs)

    with keras.RematScope("full"):
        asked, layer = [], Asked()
    layer(X)
    assert asked == [layer] and len(recomputed) == 1
    private.never_recompute(layer)
    layer(X)
    assert len(recomputed) == 1


def test_called():
    layer = keras.layers.Dense(2)
    layer.build(X.shape)
    assert not private.was_called(layer)
    layer(X)
    assert private.was_called(layer)


def test_h5_entry_group(tmp_path):
    class Loading(keras.layers.Identity):
        def load_own_variables(self, store):
            found.append(private.is_in_the_file(store))

    found, path = [], tmp_path / "one.weights.h5"
    keras.Sequential([keras.Input([4]), Loading()]).save_weights(path)
    model = keras.Sequential([keras.Input([4]), Loading(), Loading()])
    model.load_weights(path, skip_mismatch=True)
    assert found == [True, False]


@pytest.mark.parametrize(
    "layer", [keras.layers.MultiHeadAttention(2, 16), keras.layers.GroupQueryAttention(16, 2, 2)]
)
def test_query_dense_and_inverse_sqrt_key_dim(layer):
    layer(X, X)
    names = [x.name for x in private.projections(layer).values()]
    assert names == ["query", "key", "value", "attention_output"]
    assert private.scale(layer) == 0.25


def test_dropout_layer():
    layer = keras.layers.MultiHeadAttention(2, 4, dropout=0.5)
    layer(X, X)
    assert any(x is private.seed_generator(layer).state for x in layer.variables)


def test_flatten_layers():
    layer = keras.layers.Layer()
    layer.inner = [keras.Sequential([keras.layers.ReLU()]), keras.layers.ReLU()]
    assert private.sublayers(layer) == list(layer.inner)


def test_the_class_and_call_signature_of_a_layer():
    class Scaled(keras.layers.Layer):
        def call(self, x, scale=1, training=None):
            return x * scale * self.factor * (2 if training else 1)

    layer, twin = keras.layers.Identity(name="kept"), Scaled()
    model, twin.factor = keras.Sequential([keras.Input([3, 4]), layer]), 3
    private.turn_into(layer, twin)
    assert layer.name == "kept" and np.all(layer(X, scale=5) == 15)
    assert np.all(model(X, training=True) == 6)
    with private.as_class(layer, keras.layers.Identity):
        assert type(layer) is keras.layers.Identity
    assert type(layer) is Scaled


def test_trackable_children_and_lookup_dependency(tmp_path):
    met = []

    class Noted(private.WithNoteInCheckpoints, keras.layers.MultiHeadAttention):
        def _note(self):
            return self.name

        def _meet_in_checkpoint(self, names):
            met.append(list(names))

    stored, restored = Noted(1, 2, name="first"), Noted(1, 2, name="second")
    for layer in stored, restored:
        layer.build(X.shape, X.shape)
    path = tf.train.Checkpoint(layer=stored).write(tmp_path / "checkpoint")
    assert not met
    tf.train.Checkpoint(layer=restored).read(path).assert_consumed()
    (names,) = (x for x in met if x[-1] == "_output_dense")
    assert met[0] == ["first"] and private.are_of_dense_attention(names)


def test_predict_function():
    model = keras.Sequential([keras.layers.Rescaling(2.0)])
    model.predict(X, verbose=0)
    model.layers[0].scale = 3.0
    private.forget_compiled_functions(model)
    assert np.all(model.predict(X, verbose=0) == 3)


def test_the_call_context_of_keras_2(monkeypatch):
    """A real Keras 2 model is in test_defaults.py."""
    assert not private.is_in_a_call_of_keras_2()
    module = types.SimpleNamespace(call_context=lambda: types.SimpleNamespace(in_call=True))
    monkeypatch.setitem(sys.modules, "tf_keras.src.engine.base_layer_utils", module)
    assert private.is_in_a_call_of_keras_2()
