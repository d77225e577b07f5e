import json
import pickle
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from blocksparse.keras import sparsify, summary
from tests.keras import whole_models
from tests.keras.layer_as_stock import assert_close
from tests.keras.layer_defaults import DATA
from tests.keras.whole_models import INPUTS, LENGTH, PATTERN, VISIBLE, nested, sparse_names

X = INPUTS[0]


def sparse(model, **options):
    return sparsify(model, PATTERN, **{"max_length": LENGTH} | options)


class Subclassed(keras.Model):
    """It is not registered, and Keras writes its config."""

    def __init__(self, how="self", **options):
        super().__init__(**options)
        self.how, self.attention = how, layers.MultiHeadAttention(2, 4, name="attention")

    def call(self, x):
        if self.how == "unused":
            self.attention.built or self.attention.build(x.shape, x.shape)
            return x
        if self.how == "twice":
            x = self.attention(x, x[:, :3])
        return self.attention(x, x + 1 if self.how == "copy" else x)


def subclassed(*args, **options):
    model = Subclassed(*args, **options)
    model(X)
    return model


def test_a_nested_model_predicts_trains_and_loads(tmp_path):
    whole_models.a_nested_model(tmp_path)


def test_a_stored_file():
    """It is never written again."""
    loaded = keras.saving.load_model(DATA / "sparsified_v1.keras")
    assert_close(loaded(INPUTS), whole_models.masked_like(loaded)(INPUTS))


def test_a_file_does_not_load_dense_without_the_import():
    with mock.patch.dict(keras.saving.get_custom_objects()) as known:
        del known["blocksparse>Sparsified"]
        with pytest.raises(TypeError, match="blocksparse>Sparsified"):
            keras.saving.load_model(DATA / "sparsified_v1.keras")


def test_a_part_that_is_cloned_or_pickled_stays_sparse():
    stack = sparse(nested()).get_layer("stack")
    config = json.loads(json.dumps(stack.get_config()))
    clone = type(stack).from_config(type(stack).from_config(config).get_config())
    first = clone(*INPUTS)  # which builds it
    assert sparse_names(clone) == ["grouped", "own"]
    assert_close(first, clone(*INPUTS))
    model = _Registered()
    model(X)
    assert_close(pickle.loads(pickle.dumps(sparse(model)))(X), model(X))


@keras.saving.register_keras_serializable("tests")
class _Registered(Subclassed):
    pass


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_subclassed_model(policy, tmp_path):
    model = subclassed()
    model.attention.dtype_policy = policy
    want = model.attention(X, X, attention_mask=VISIBLE)
    sparse(model).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": Subclassed})
    assert isinstance(loaded, Subclassed) and sparse_names(loaded) == ["attention"]
    for each in model, loaded:
        assert np.allclose(tf.cast(each(X), "float32"), tf.cast(want, "float32"), atol=3e-2)


def test_lora_frozen_weights_and_a_window_are_kept(tmp_path):
    x, stock = keras.Input([None, 8]), layers.MultiHeadAttention(2, 4, sliding_window=3)
    model = keras.Model(x, stock(x, x))
    stock.query_dense.enable_lora(2, b_initializer="random_normal")
    stock.key_dense.trainable = False
    want, trained = stock(X, X, attention_mask=VISIBLE), [w.path for w in model.trainable_weights]
    sparse(model).export(tmp_path / "exported", verbose=False)
    assert [w.path for w in model.trainable_weights] == trained
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close(exported.serve(X), want)


def test_layers_chooses_and_a_second_call_adds(tmp_path):
    model = sparse(nested(), layers=["stack/*/own", "*plain"])
    assert sparse_names(model) == ["own", "plain"]
    sparsify(model, "causal", max_length=LENGTH).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert sparse_names(loaded) == ["grouped", "own", "plain"]
    assert_close(loaded(INPUTS), model(INPUTS))


def test_summary():
    model = sparse(nested(), layers="*plain", tolerance=0.05)
    sparsify(model, tolerance=0.1, layers="stack/*/own")
    texts = {path.rpartition("/")[2]: text for path, text in summary(model).items()}
    assert texts.pop("plain") == f"{PATTERN}, tolerance=0.05"
    assert texts.pop("own") == "tolerance=0.1"
    assert "grouped" in texts and set(texts.values()) == {"dense"}


def test_the_weights_go_back_into_a_dense_model():
    model, again = nested(), nested()
    want = model(INPUTS)
    again.set_weights(sparse(model).get_weights())
    assert_close(again(INPUTS), want)


def test_padding_stays_hidden_after_a_residual_connection():
    """Keras's layer deletes the mask of its input, so that its later blocks see the padding."""
    tokens = keras.Input([None], dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)]))
    model, text = keras.Model(tokens, x), np.int32([[1, 2, 3, 0, 0, 0]])
    alone = model(text[:, :3])
    assert_close(sparsify(model, "full", max_length=8)(text)[:, :3], alone)


def test_a_host_whose_code_has_changed_is_not_loaded_dense():
    config = sparse(subclassed()).get_config()
    config["sparsified"]["layers"]["attention 1"] = config["sparsified"]["layers"]["attention 0"]
    with pytest.raises(ValueError, match=r"had sparse attention in .*attention 1"):
        type(sparse(subclassed())).from_config(config)(X)


def test_nothing_changes_if_one_layer_is_refused():
    x = keras.Input([LENGTH, 8])
    y = layers.MultiHeadAttention(2, 4)(x, x)
    model = keras.Model(x, layers.MultiHeadAttention(2, 4, use_gate=True, name="gated")(y, y))
    with pytest.raises(ValueError, match="gated: layer has use_gate"):
        sparse(model)
    assert {type(x) for x in model.layers[1:]} == {layers.MultiHeadAttention}


def _only_cross_attention():
    x, memory = keras.Input([LENGTH, 8]), keras.Input([5, 8])
    return keras.Model([x, memory], layers.MultiHeadAttention(2, 4, name="cross")(x, memory))


def _of_unknown_shapes():
    model = Subclassed()
    model.attention.build(X.shape, X.shape)
    model.built = True
    return model


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: sparse(subclassed("copy")), ValueError, "whether attention .*different.*layers="),
        (lambda: sparse(subclassed("twice")), ValueError, "more than one way.*layers="),
        (lambda: sparse(subclassed("unused")), ValueError, "does not reach.*layers="),
        (lambda: sparse(_of_unknown_shapes()), ValueError, "cannot be traced.*layers="),
        (lambda: sparse(_only_cross_attention()), ValueError, "has no Multi.*cross.*layers="),
        (lambda: sparse(keras.Sequential([keras.Input([3]), layers.ReLU()])), ValueError, "has no"),
        (lambda: sparse(subclassed(), layers="atention"), ValueError, "matches none of attention"),
        (lambda: sparse(sparse(nested())), ValueError, "already sparse in .*plain"),
        (lambda: sparse(sparse(subclassed()), layers="attention"), ValueError, "already sparse"),
        (lambda: sparse(subclassed(), layers=[3]), TypeError, "layers must be a glob"),
        (lambda: sparse(subclassed(), num_heads=3), TypeError, "options may be.*num_heads"),
        (lambda: sparsify(subclassed(), PATTERN), ValueError, "max_length is required"),
        (lambda: sparsify(subclassed()), ValueError, "pattern"),
        (lambda: sparse(Subclassed()), ValueError, "must be built"),
        (lambda: sparse(len), TypeError, "model must be"),
    ],
)
def test_bad_input_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
