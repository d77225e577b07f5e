"""The TensorFlow side of the fused op."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from blocksparse._attention_arguments import LABELS, Options, prepare
from blocksparse._group_tables import attention_inputs
from blocksparse._layout import Layout
from blocksparse._tf import arguments
from blocksparse._tf.calls import call
from blocksparse._tf.constants import constants


def attend(q: Any, k: Any, v: Any, layout: Layout, options: Options) -> tuple[tf.Tensor, tf.Tensor]:
    inputs, attributes = prepare(arguments, q, k, v, layout, options)
    out, lse = call(
        "BlocksparseAttention", inputs | constants(layout, attention_inputs), attributes, LABELS
    )
    return out, lse


def _split_heads(name: str, value: Any, heads: int) -> tf.Tensor:
    meaning = "[batch, length, heads * size]"
    x = arguments.with_shape(name, arguments.floats(name, value), [None] * 3, meaning)
    if x.shape[2] is not None and x.shape[2] % heads:
        raise ValueError(
            f"the last axis of {name} must be a multiple of the {heads} heads, got {x.shape[2]}"
        )
    batch, length, width = arguments.dimensions(x)
    return tf.reshape(x, [batch, length, heads, width // heads])


def on_joined_heads(attention: Callable[..., Any], heads: int, **inputs: Any) -> Any:
    """Calls `attention(q, k, v)` for tensors [batch, length, heads * size]."""
    result = attention(*(_split_heads(name, x, heads) for name, x in inputs.items()))
    out, *lse = result if isinstance(result, tuple) else [result]
    batch, length, _, size = arguments.dimensions(out)
    out = tf.reshape(out, [batch, length, heads * size])
    return (out, *lse) if lse else out
