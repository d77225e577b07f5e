"""The helpers of `_chain/dense.py`, in TensorFlow's own ops."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v2 as tf

from blocksparse._backends.tensorflow.backend import TENSORFLOW
from blocksparse._chain.tensorflow import arguments
from blocksparse._checks import ADDITIVE_MASK_ADVICE, refuse_additive, without_numpy_masks


def float_cast(x: Any, dtype: Any, dx_dtype: Any, name: str | None) -> tf.Tensor:
    x, dtype = TENSORFLOW.floats("x", x), arguments.float_type("dtype", dtype)
    if dx_dtype is None:
        return tf.cast(x, dtype, name=name)
    dx_dtype = arguments.float_type("dx_dtype", dx_dtype)

    @tf.custom_gradient
    def cast(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.cast(x, dtype, name=name), lambda dy: tf.cast(tf.cast(dy, dx_dtype), x.dtype)

    return cast(x)


def transpose_0213(x: Any) -> tf.Tensor:
    x = arguments.with_shape("x", TENSORFLOW.tensor("x", x), [None] * 4, "[a, b, c, d]")
    return tf.transpose(x, [0, 2, 1, 3])


def _factors(mask: tf.Tensor) -> tf.Tensor:
    """In float32. A negative one is refused, since an additive mask would be read inverted."""
    if mask.dtype.is_bool:
        return tf.cast(mask, tf.float32)
    factors = TENSORFLOW.real("mask", mask)
    if (values := TENSORFLOW.readable(mask)) is not None:
        refuse_additive("mask", values)
        return factors
    is_additive = tf.reduce_any(factors < 0)
    message = f"mask holds a negative value, so {ADDITIVE_MASK_ADVICE}"
    with tf.control_dependencies([tf.debugging.Assert(~is_additive, [message])]):
        return tf.where(is_additive, float("nan"), factors)  # XLA ignores the assertion


def masked_softmax(x: Any, mask: Any, scale: Any) -> tf.Tensor:
    x = TENSORFLOW.floats("x", x)
    if x.shape.rank == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    scale = arguments.with_shape("scale", TENSORFLOW.real("scale", scale), [], "of a scalar")
    scores = tf.cast(x, tf.float32)
    if mask is None:
        return tf.cast(tf.nn.softmax(scores * scale), x.dtype)
    mask = TENSORFLOW.tensor("mask", without_numpy_masks("mask", mask, hide=True))
    factors = _factors(mask)
    try:
        factors = tf.broadcast_to(factors, tf.shape(x))
    except (ValueError, tf.errors.OpError):
        raise ValueError(f"mask must broadcast to {x.shape}, got shape {mask.shape}") from None
    visible = tf.not_equal(factors, 0)
    # Hidden scores go before any product, so that a NaN among them reaches no gradient.
    scores = tf.where(visible, scores, 0.0) * factors * scale
    weights = tf.nn.softmax(tf.where(visible, scores, tf.float32.min))
    return tf.cast(tf.where(visible, weights, 0.0), x.dtype)


def softmax_cross_entropy(logits: Any, labels: Any) -> tf.Tensor:
    logits, labels = TENSORFLOW.floats("logits", logits), TENSORFLOW.integers("labels", labels)
    shape = TENSORFLOW.shape(logits)
    if shape == []:
        raise ValueError("logits must have at least one dimension, got a scalar")
    if shape is not None:
        labels = arguments.with_shape("labels", labels, shape[:-1], "logits.shape[:-1]")
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, tf.cast(logits, tf.float32))
