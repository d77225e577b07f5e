"""Weights keep their rules in a `tf.train.Checkpoint` and in a legacy `.h5` model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse.keras import BlocksparseAttention
from tests.keras.layer_as_stock import LENGTH, REAL, STREAMING, X, assert_close
from tests.keras.layer_defaults import DATA, _as_in_the_second_release, reference

# What the second release itself computed with the weights in its files.
TOKENS, LOSS, *OUTPUTS = np.load(DATA / "model_v2_io.npz").values()


def restore(model, path):
    return tf.train.Checkpoint(model=model).read(str(path))


def assert_follows(layer, skips_padding):
    got, visible = layer(X, mask=REAL)[2, 26:], layer.layout.to_mask()
    if skips_padding:
        assert_close(got, reference(layer, X[2, 26:], visible))
    else:
        assert_close(got, reference(layer, X[2], visible & REAL[2] | np.diag(~REAL[2]))[26:])


def layer_of(**options):
    return BlocksparseAttention(2, 4, STREAMING, max_length=LENGTH, **options)


def test_a_checkpoint_of_the_second_release(tmp_path):
    model, again = _as_in_the_second_release(), _as_in_the_second_release()
    restore(model, DATA / "model_v2").assert_consumed()
    restore(again, tf.train.Checkpoint(model=model).write(tmp_path / "again")).assert_consumed()
    model.save(tmp_path / "model.keras")
    for each in model, again, keras.saving.load_model(tmp_path / "model.keras"):
        assert_close([*each(TOKENS), sum(each.losses)], [*OUTPUTS, LOSS])


def test_a_traced_model_refuses_it():
    model = _as_in_the_second_release()
    keras.Model(model.input, model.outputs[0]).predict(TOKENS, verbose=0)
    with pytest.raises(ValueError, match="already traced"):
        restore(model, DATA / "model_v2")


def test_a_legacy_model_of_the_second_release():
    model = keras.saving.load_model(DATA / "model_v2.h5")
    assert_close([*model(TOKENS), sum(model.losses)], [*OUTPUTS[:3], LOSS])
    assert [x.get_config()["rules"] for x in model.layers[2:]] == [1, 1, 1]


@pytest.mark.parametrize(("stored", "own"), [(3, 3), (3, 1), (1, 3)])
@pytest.mark.parametrize("is_built", [False, True])
def test_a_new_checkpoint_has_its_rules(stored, own, is_built, tmp_path):
    source, layer = layer_of(rules=stored), layer_of(rules=own)
    for each in [source, layer][: 1 + is_built]:
        each.build(X.shape)
    status = restore(layer, tf.train.Checkpoint(model=source).write(tmp_path / "new"))
    assert_follows(layer, skips_padding=stored == 3)
    status.assert_consumed()


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.MultiHeadAttention(2, 4),
        lambda: keras.layers.GroupQueryAttention(4, 2, 2),
    ],
)
def test_dense_weights_are_not_taken_for_old_ones(make, tmp_path):
    stock, layer = make(), layer_of()
    stock(X, X)
    layer.build(X.shape)
    restore(layer, tf.train.Checkpoint(model=stock).write(tmp_path / "dense")).assert_consumed()
    assert_follows(layer, skips_padding=True)


def test_a_saved_model_read_as_a_checkpoint(tmp_path):
    source, layer = layer_of(), layer_of(rules=1)
    for each in source, layer:
        each.build(X.shape)
    tf.saved_model.save(source, str(tmp_path))
    tf.train.Checkpoint(layer).read(str(tmp_path / "variables/variables")).expect_partial()
    assert_close(layer.get_weights(), source.get_weights())
    assert_follows(layer, skips_padding=True)
