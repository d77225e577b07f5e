"""What `from_layer` reads from Keras's own attention layers."""

import warnings
from typing import Any, NamedTuple

import keras

from blocksparse import patterns
from blocksparse.patterns import Pattern

_KINDS = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention
_PROJECTIONS = "_query_dense", "_key_dense", "_value_dense", "_output_dense"
_SHARED_OPTIONS = [
    "dropout",
    "use_bias",
    "seed",
    "trainable",
    "kernel_initializer",
    "bias_initializer",
    "kernel_regularizer",
    "bias_regularizer",
    "kernel_constraint",
    "bias_constraint",
]


class Stock(NamedTuple):
    arguments: dict[str, Any]  # of our constructor
    shapes: list[tuple[None, None, int]]  # of the query, the value and the key
    weights: list[Any]
    trainable: list[bool]  # of each projection


def _check(layer: Any) -> None:
    if not isinstance(layer, _KINDS):
        raise TypeError(
            "layer must be a MultiHeadAttention or a GroupQueryAttention, got "
            f"{type(layer).__name__}"
        )
    if not layer.built:
        raise ValueError("layer must be built, so that it has weights; call it once")
    if hasattr(layer, "_gate_dense"):
        raise ValueError("layer has use_gate=True, and BlocksparseAttention has no gate")
    if any(getattr(layer, name).quantization_mode for name in _PROJECTIONS):
        raise ValueError("layer is quantized; convert it before quantizing")
    rank = layer._query_dense.equation.index(",")
    axes = [x % rank for x in getattr(layer, "_attention_axes", [1])]
    if rank != 3 or axes != [1]:
        raise ValueError(
            "layer must attend along axis 1 of [batch, length, width], got "
            f"attention_axes={axes} of {rank}"
        )
    (kind,) = (x for x in _KINDS if isinstance(layer, x))
    for method in ("call", "_compute_attention"):
        if getattr(type(layer), method) is not getattr(kind, method):
            warnings.warn(
                f"{type(layer).__name__} has its own {method}, which is lost", stacklevel=4
            )


def _within_window(pattern: Any, width: int) -> Pattern:
    pattern = patterns.parse(pattern) if isinstance(pattern, str) else pattern
    if not isinstance(pattern, Pattern):
        raise TypeError(
            "layer has a sliding_window, so pattern must be a pattern or its text, got "
            f"{type(pattern).__name__}"
        )
    return pattern & patterns.window(width - 1, width - 1)


def read(layer: Any, pattern: Any) -> Stock:
    _check(layer)
    config, projections = layer.get_config(), [getattr(layer, name) for name in _PROJECTIONS]
    query, key, value, output = (tuple(x.kernel.shape) for x in projections)
    window = config.get("sliding_window")
    arguments = {name: config.get(name) for name in _SHARED_OPTIONS} | {
        "num_heads": query[1],
        "key_dim": query[2],
        "num_key_value_heads": key[1],
        "value_dim": value[2],
        "output_shape": None if output[2:] == query[:1] else output[2:],
        "pattern": pattern if window is None else _within_window(pattern, window),
        "dtype": layer.dtype_policy,
    }
    if (regularizer := config.get("activity_regularizer")) is not None:
        arguments["activity_regularizer"] = regularizer
        warnings.warn(
            "activity_regularizer will apply to the output alone, and not to q, k and v",
            stacklevel=3,
        )
    # `kernel` includes what LoRA adds.
    weights = [w for x in projections for w in (x.kernel, x.bias) if w is not None]
    shapes = [(None, None, x[0]) for x in (query, value, key)]
    return Stock(arguments, shapes, weights, [x.trainable for x in projections])
