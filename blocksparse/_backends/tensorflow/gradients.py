"""Registers the gradients. Those of the chain are made of its own ops, and so have gradients."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v2 as tf

from blocksparse._backends.ops import CHOOSING_OPS, OPS
from blocksparse._backends.tensorflow.calls import call
from blocksparse._backends.tensorflow.chain import Chain
from blocksparse._backends.tensorflow.private import unwanted_gradients

# For each input that has a gradient, a function that computes it, called only if it is wanted.
Gradients = dict[str, Callable[[], tf.Tensor]]
Inputs = dict[str, tf.Tensor]


def _inputs_and_wanted(op: Any) -> tuple[Inputs, list[str]]:
    operands = OPS[op.type].inputs
    keys = [key for key, x in operands.items() if not x.optional or op.get_attr(f"{key}_count")]
    unwanted = unwanted_gradients(op)
    wanted = [key for at, key in enumerate(keys) if at not in unwanted]
    return dict(zip(keys, op.inputs, strict=True)), wanted


def _gradient_of(name: str) -> Callable[[Callable[..., Gradients]], None]:
    def register(rule: Callable[..., Gradients]) -> None:
        @tf.RegisterGradient(name)
        def gradient(op: Any, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
            inputs, wanted = _inputs_and_wanted(op)
            gradients = rule(op, inputs, *map(tf.convert_to_tensor, upstream))
            return [gradients[x]() if x in gradients and x in wanted else None for x in inputs]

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


def _sum_like(terms: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 0:
        return tf.reduce_sum(terms)
    shape = tf.shape(x)
    axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=shape, s1=tf.shape(terms))
    return tf.cast(tf.reshape(tf.reduce_sum(terms, axes), shape), x.dtype)


def _looks_constant(x: tf.Tensor) -> bool:
    while x.op.type in ("Cast", "Identity"):
        x = x.op.inputs[0]
    return x.op.type in ("Const", "StopGradient")


def _by_gradient_ops(op: Any, *upstream: tf.Tensor) -> list[tf.Tensor | None]:
    described, (inputs, wanted) = OPS[op.type], _inputs_and_wanted(op)
    attributes = {name: op.get_attr(name) for name in described.attributes}
    given = described.gradient_inputs(inputs, op.outputs, [*map(tf.convert_to_tensor, upstream)])
    run = functools.cache(
        lambda name: tf.nest.flatten(call(name, OPS[name].own_inputs(given), attributes))
    )
    # A graph asks for every gradient, and prunes those that nothing uses. So a constant's comes
    # last, from an op that serves nothing else unless that op is needed anyway.
    unlikely = [x for x in wanted if isinstance(op, tf.Operation) and _looks_constant(inputs[x])]
    unlikely = [x for x in unlikely if x not in next(iter(described.gradient_ops.values()))]
    gradients = described.gradients(set(wanted) - set(unlikely), inputs, run, _sum_like)
    gradients |= described.gradients(unlikely, inputs, run, _sum_like)
    return [gradients.get(name) for name in inputs]


def _refuse(op: Any, *_: Any) -> None:
    raise NotImplementedError(OPS[op.type].why_no_derivative)


for _op in OPS.values():
    if _op.gradient_ops:
        tf.RegisterGradient(_op.name)(_by_gradient_ops)
    if "page_table" in _op.inputs:
        tf.RegisterGradient(_op.name)(_refuse)
    for _name in _op.gradient_ops:
        tf.RegisterGradient(_name)(_refuse)
for _name in CHOOSING_OPS:
    tf.no_gradient(_name)
