"""What `from_layer` reads from Keras's own attention layers."""

import inspect
import math
from typing import Any, NamedTuple

import keras

from blocksparse import patterns
from blocksparse.patterns import Pattern

_KINDS = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention
_PROJECTIONS = "_query_dense", "_key_dense", "_value_dense", "_output_dense"
_SHARED_OPTIONS = [
    "name",
    "dropout",
    "use_bias",
    "seed",
    "trainable",
    "kernel_initializer",
    "bias_initializer",
    "kernel_regularizer",
    "bias_regularizer",
    "activity_regularizer",
    "kernel_constraint",
    "bias_constraint",
]
# A subclass's own versions of these have no part in what a built layer computes.
_HARMLESS = {"__init__", "get_config", "from_config", "compute_output_shape", "compute_output_spec"}


class Stock(NamedTuple):
    arguments: dict[str, Any]  # of our constructor
    shapes: list[tuple[None, None, int]]  # of the query, the value and the key


def _overrides(layer: Any) -> list[str]:
    """What `layer` does in another way than Keras's class."""
    (kind,) = (x for x in _KINDS if isinstance(layer, x))
    own = {name for x in type(layer).__mro__ if x not in kind.__mro__ for name in vars(x)}
    own |= vars(layer).keys() - {"build", "quantize"}  # which Keras wraps in each instance
    found = [x for x in sorted(own - _HARMLESS) if inspect.isfunction(getattr(kind, x, None))]
    found += [x for x in _PROJECTIONS if type(getattr(layer, x)) is not keras.layers.EinsumDense]
    if not found:
        scale = getattr(layer, "_inverse_sqrt_key_dim", getattr(layer, "_inverse_sqrt_head_dim", 0))
        if scale and not math.isclose(scale, layer._query_dense.kernel.shape[-1] ** -0.5):
            found.append("scale")
    return found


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
    if lost := _overrides(layer):
        raise ValueError(
            f"{type(layer).__name__} has its own {', '.join(lost)}, which a copy would lose. "
            "Subclass BlocksparseAttention to do the same, and copy the weights with set_weights."
        )
    if any(getattr(layer, name).quantization_mode for name in _PROJECTIONS):
        raise ValueError("layer is quantized; convert it before quantizing")
    rank = layer._query_dense.equation.index(",")
    axes = [x % rank for x in getattr(layer, "_attention_axes", [1])]
    if rank != 3 or axes != [1]:
        raise ValueError(
            "layer must attend along axis 1 of [batch, length, width], got "
            f"attention_axes={axes} of {rank}"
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
    return Stock(arguments, [(None, None, x[0]) for x in (query, value, key)])


def copy_weights(layer: Any, copy: Any, options: dict[str, Any]) -> None:
    """With LoRA's, and with what is frozen unless `options` say what trains."""
    for name in _PROJECTIONS:
        source, target = getattr(layer, name), getattr(copy, name)
        if source.lora_enabled:
            target.enable_lora(source.lora_rank)
            target.lora_alpha = getattr(source, "lora_alpha", source.lora_rank)
        if [w.shape for w in source.weights] != [w.shape for w in target.weights]:
            raise ValueError(f"options must not change the weights' shapes, got {options}")
        target.set_weights(source.get_weights())
        if "trainable" not in options:
            target.trainable = source.trainable
            for old, new in zip(source.weights, target.weights, strict=True):
                new.trainable = old.trainable
