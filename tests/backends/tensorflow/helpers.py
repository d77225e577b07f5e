import tensorflow as tf

from tools.cases.inputs import normal


def tensors(seed, *shapes, dtype="float32"):
    return [tf.constant(x) for x in normal(seed, *shapes, dtype=dtype)]


def with_gradients(function, *inputs):
    """[output, *gradients], for an upstream gradient that is exact in every type."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        out = function(*inputs)
    upstream = tf.reshape(tf.range(tf.size(out)) * 7 % 13 - 6, tf.shape(out)) / 4
    return [out, *tape.gradient(out, inputs, tf.cast(upstream, out.dtype))]


def dense_attention(q, k, v, visible, scale):
    """In float64 and TensorFlow's own ops, on [batch, length, heads, size]."""
    q, k, v, scale = (tf.cast(x, tf.float64) for x in (q, k, v, scale))
    scores = tf.where(visible, scale * tf.einsum("bihd,bjhd->bhij", q, k), -1e200)
    weights = tf.where(visible, tf.nn.softmax(scores), 0)
    return tf.einsum("bhij,bjhd->bihd", weights, v)
