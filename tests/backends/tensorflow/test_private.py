"""A release of TensorFlow that changes something private that we rely on fails here."""

import tensorflow as tf

import blocksparse as bs
from blocksparse._backends.tensorflow import gradients, private


def test_skip_input_indices(monkeypatch):
    found = []

    def noted(op):
        found.extend(private.unwanted_gradients(op))
        return found

    monkeypatch.setattr(gradients, "unwanted_gradients", noted)
    q, k = tf.ones([1, 8, 1, 8]), tf.ones([1, 8, 1, 8])
    with tf.GradientTape() as tape:
        tape.watch(q)
        out = bs.attention(q, k, k, bs.Layout([[1]], 8))
    tape.gradient(out, q)
    assert 0 not in found and {1, 2} <= set(found)
