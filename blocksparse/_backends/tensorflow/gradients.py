"""Registers the gradients. Those of the chain are made of its own ops, and so have gradients."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v2 as tf

from blocksparse._backends.ops import OPS, PAGED
from blocksparse._backends.tensorflow.calls import call
from blocksparse._backends.tensorflow.chain import Chain

# For each input that has a gradient, a function that computes it, called only if it is wanted.
Gradients = dict[str, Callable[[], tf.Tensor]]
Inputs = dict[str, tf.Tensor]


def _gradient_of(name: str) -> Callable[[Callable[..., Gradients]], None]:
    operands = OPS[name].inputs

    def register(rule: Callable[..., Gradients]) -> None:
        @tf.RegisterGradient(name)
        def gradient(op: Any, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
            keys = [k for k, x in operands.items() if not x.optional or op.get_attr(f"{k}_count")]
            inputs = dict(zip(keys, op.inputs, strict=True))
            gradients = rule(op, inputs, *map(tf.convert_to_tensor, upstream))
            for unwanted in getattr(op, "skip_input_indices", None) or ():
                gradients.pop(keys[unwanted], None)
            return [gradients[key]() if key in gradients else None for key in keys]

    return register


def _chain(op: Any, inputs: Inputs) -> Chain:
    return Chain(
        {key: inputs[key] for key in ("nt_lut", "nn_lut", "tn_lut")},
        {key: op.get_attr(key) for key in ("version", "block_size", "heads", "q_len", "k_len")},
    )


def _where_weighted(y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`x` in float32, with 0 for whatever lies under a weight of 0, which may be NaN."""
    return tf.where(tf.equal(y, 0), 0.0, tf.cast(x, tf.float32))


def _scale_gradient(chain: Chain, factor: tf.Tensor, dy: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    unscaled = chain.softmax_grad(dy, y, tf.constant(1.0), "float32")
    return tf.reduce_sum(_where_weighted(y, factor) * unscaled)


@_gradient_of("BlocksparseNT")
def _nt(op: Any, inputs: Inputs, dc: tf.Tensor) -> Gradients:
    chain = _chain(op, inputs)
    return {"a": lambda: chain.nn(dc, inputs["b"]), "b": lambda: chain.tn(dc, inputs["a"])}


@_gradient_of("BlocksparseNN")
def _nn(op: Any, inputs: Inputs, dc: tf.Tensor) -> Gradients:
    chain, a, b = _chain(op, inputs), inputs["a"], inputs["b"]
    return {"a": lambda: chain.nt(dc, b, a.dtype.name), "b": lambda: chain.tn(a, dc)}


@_gradient_of("BlocksparseTN")
def _tn(op: Any, inputs: Inputs, dc: tf.Tensor) -> Gradients:
    chain, a, b = _chain(op, inputs), inputs["a"], inputs["b"]
    return {"a": lambda: chain.nt(b, dc, a.dtype.name), "b": lambda: chain.nn(a, dc)}


@_gradient_of("BlocksparseSoftmax")
def _softmax(op: Any, inputs: Inputs, dy: tf.Tensor) -> Gradients:
    chain, x, y = _chain(op, inputs), inputs["x"], op.outputs[0]

    def of_scale() -> tf.Tensor:
        # A row's mean does not matter, but would leak in, since rounded weights do not sum to 1.
        scores = _where_weighted(y, x)
        mean = tf.stop_gradient(chain.row_sums(tf.cast(y, tf.float32) * scores))
        return _scale_gradient(chain, scores - mean, dy, y)

    return {
        "x": lambda: chain.softmax_grad(dy, y, inputs["scale"], x.dtype.name),
        "scale": of_scale,
    }


@_gradient_of("BlocksparseSoftmaxGrad")
def _softmax_grad(op: Any, inputs: Inputs, u: tf.Tensor) -> Gradients:
    """The op is scale y (dy - sum(y dy)), and `u` is the gradient of its output."""
    chain, scale, dtype = _chain(op, inputs), inputs["scale"], inputs["y"].dtype
    y = tf.cast(inputs["y"], tf.float32)
    u, dy = _where_weighted(y, u), _where_weighted(y, inputs["dy"])

    def of_y() -> tf.Tensor:
        unscaled = u * (dy - chain.row_sums(y * dy)) - dy * chain.row_sums(y * u)
        return tf.cast(scale * unscaled, dtype)

    return {
        "dy": lambda: chain.softmax_grad(u, y, scale, dtype.name),
        "y": of_y,
        "scale": lambda: _scale_gradient(chain, u, dy, y),
    }


def _by_gradient_op(op: Any, inputs: Inputs, *upstream: tf.Tensor) -> Gradients:
    described = OPS[op.type]
    attributes = {name: op.get_attr(name) for name in described.attributes}
    inputs = described.gradient_inputs(inputs, op.outputs, upstream)
    return described.gradients(call(described.gradient_op, inputs, attributes), tf.reduce_sum)


def _refuse(op: Any, *_: Any) -> None:
    raise NotImplementedError(OPS[op.type].why_no_derivative)


for _op in OPS.values():
    if _op.gradient_op:
        _gradient_of(_op.name)(_by_gradient_op)
        tf.RegisterGradient(_op.gradient_op)(_refuse)
tf.RegisterGradient(PAGED)(_refuse)
