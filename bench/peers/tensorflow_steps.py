"""Attention in TensorFlow, ours and the dense peer's, as functions that can be timed."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import blocksparse as bs
from blocksparse._measure.steps.tensorflow import steps_of

Attend = Callable[[Any, Any, Any], Any]  # on [batch, length, heads, size]


def chain(layout: bs.Layout, heads: int) -> Attend:
    bst = bs.BlocksparseTransformer(layout, heads=heads)

    def attend(*inputs: tf.Tensor) -> tf.Tensor:
        q, k, v = (tf.reshape(x, [*x.shape[:2], -1]) for x in inputs)
        weights = bst.masked_softmax(bst.query_key_op(q, k), inputs[0].shape[-1] ** -0.5)
        return tf.reshape(bst.weight_value_op(weights, v), inputs[0].shape)

    return attend


def fused(layout: bs.Layout) -> Attend:
    return lambda q, k, v: bs.attention(q, k, v, layout)


def dense(layout: bs.Layout) -> Attend:
    mask = tf.constant(layout.to_mask()[None])
    return lambda q, k, v: keras.ops.dot_product_attention(q, k, v, mask=mask)


def step(
    attend: Attend, arrays: Sequence[Any], train: bool, xla: bool = False
) -> Callable[[], Any]:
    """`arrays` are q, k, v and the output's gradient. A run gives the output and the gradients."""
    steps = steps_of(attend, [tf.constant(array) for array in arrays], xla, "CPU:0")
    # TensorFlow frees the copies that it made of the arrays at its next conversion. Were that
    # during a run, it would hide as much of the run's memory.
    tf.constant(np.zeros(1))
    return steps.training if train else lambda: [steps.forward()]
