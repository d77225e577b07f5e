"""Files of earlier releases. They are never written again: every release must open them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from blocksparse import patterns
from blocksparse.keras import BlocksparseAttention
from tests.keras import layer_defaults
from tools.cases import oracle
from tools.cases.inputs import normal
from tools.harness.processes import ROOT

DATA = ROOT / "tests/data"


def test_keras_file_version_1():
    """One layer has a pattern's text and grouped heads, the other a Layout."""
    x, want = np.load(DATA / "model_v1_io.npz").values()
    oracle.assert_close(keras.saving.load_model(DATA / "model_v1.keras")(x), want)


def test_weights_file_version_1():
    """It finds weights by the names of the layer's attributes."""
    layer = BlocksparseAttention(
        2, 4, "causal", max_length=40, block_size=16, num_key_value_heads=1, dropout=0.1
    )
    inputs = keras.Input([None, 8])
    model = keras.Model(inputs, layer(inputs))
    model.load_weights(DATA / "model_v1.weights.h5")
    stored = np.load(DATA / "weights_v1_io.npz")
    oracle.assert_close(model(stored["x"]), stored["y"])


def test_files_of_the_second_release(tmp_path):
    layer_defaults.files_of_the_second_release(tmp_path)


def test_a_file_of_the_third_release(tmp_path):
    layer_defaults.a_file_of_the_third_release(tmp_path)


@pytest.mark.parametrize("jit", [False, True])
def test_saved_model_version_1(jit):
    """It holds all seven ops: the chain and the fused op, each with its gradients."""
    model = tf.saved_model.load(str(DATA / "saved_model_v1"))
    inputs = normal(0, *[(1, 40, 2, 4)] * 4)
    mask = patterns.parse("per_head(causal, window(5, 2))").layout(40).to_mask()
    want = oracle.attention(*inputs, mask, 0.5)[:4]
    for function in (model.chain, model.fused):
        oracle.assert_close(
            tf.function(lambda *x, f=function: f(*x), jit_compile=jit)(*inputs), want
        )
