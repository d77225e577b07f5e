"""What `from_layer` reads from Keras's own attention layers."""

import inspect
import math
from typing import Any

import keras

from blocksparse import patterns
from blocksparse._keras import private
from blocksparse.patterns import Pattern

KINDS = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention
_SHARED_OPTIONS = {"name", "dropout", "use_bias", "seed", "trainable"}
_SHARED_KINDS = "_initializer", "_regularizer", "_constraint"
# A subclass's own versions of these have no part in what a built layer computes.
_HARMLESS = {"__init__", "get_config", "from_config", "compute_output_shape", "compute_output_spec"}


def _overrides(layer: Any, kind: type) -> list[str]:
    """What `layer` does in another way than `kind`."""
    own = {name for x in type(layer).__mro__ if x not in kind.__mro__ for name in vars(x)}
    own |= vars(layer).keys() - {"build", "quantize"}  # which Keras wraps in each instance
    found = [x for x in sorted(own - _HARMLESS) if inspect.isfunction(getattr(kind, x, None))]
    dense = private.projections(layer)
    found += [f"{x}_dense" for x in dense if type(dense[x]) is not keras.layers.EinsumDense]
    if not found and not math.isclose(private.scale(layer) ** -2, dense["query"].kernel.shape[-1]):
        found.append("scale")
    return found


def _check(layer: Any, kind: type | None) -> None:
    if not isinstance(layer, KINDS):
        raise TypeError(
            "layer must be a MultiHeadAttention or a GroupQueryAttention, got "
            f"{type(layer).__name__}"
        )
    if not layer.built:
        raise ValueError("layer must be built, so that it has weights; call it once")
    if layer.get_config().get("use_gate"):
        raise ValueError("layer has use_gate=True, and BlocksparseAttention has no gate")
    if lost := _overrides(layer, kind or next(x for x in KINDS if isinstance(layer, x))):
        raise ValueError(
            f"{type(layer).__name__} has its own {', '.join(lost)}, which a copy would lose. "
            "Subclass BlocksparseAttention to do the same, and copy the weights with set_weights."
        )
    projections = private.projections(layer)
    if any(x.quantization_mode for x in projections.values()):
        raise ValueError("layer is quantized; convert it before quantizing")
    rank = projections["query"].equation.index(",")
    axes = [x % rank for x in getattr(layer, "attention_axes", [1])]
    if rank != 3 or axes != [1]:
        raise ValueError(
            "layer must attend along axis 1 of [batch, length, width], got "
            f"attention_axes={axes} of {rank}"
        )


def _within_window(pattern: Any, width: int) -> Pattern:
    if pattern is None:
        return patterns.window(width - 1, width - 1)
    pattern = patterns.parse(pattern) if isinstance(pattern, str) else pattern
    if not isinstance(pattern, Pattern):
        raise TypeError(
            "layer has a sliding_window, so pattern must be a pattern or its text, got "
            f"{type(pattern).__name__}"
        )
    return pattern & patterns.window(width - 1, width - 1)


def read(
    layer: Any, pattern: Any, kind: type | None = None
) -> tuple[dict[str, Any], list[tuple[None, None, int]]]:
    """The arguments of our constructor, and those of `build`. `kind` is a class we stand in for."""
    _check(layer, kind)
    config, projections = layer.get_config(), private.projections(layer).values()
    query, key, value, output = (tuple(x.kernel.shape) for x in projections)
    window = config.get("sliding_window")
    arguments = {
        **{x: config[x] for x in config if x in _SHARED_OPTIONS or x.endswith(_SHARED_KINDS)},
        "num_heads": query[1],
        "key_dim": query[2],
        "num_key_value_heads": key[1],
        "value_dim": value[2],
        "output_shape": None if output[2:] == query[:1] else output[2:],
        "pattern": pattern if window is None else _within_window(pattern, window),
        "dtype": layer.dtype_policy,
    }
    return arguments, [(None, None, x[0]) for x in (query, value, key)]


def copy_weights(layer: Any, copy: Any, options: dict[str, Any]) -> None:
    """With LoRA's, and with what is frozen unless `options` say what trains."""
    for name, source in private.projections(layer).items():
        target = getattr(copy, f"{name}_dense")
        if source.lora_enabled:
            target.enable_lora(source.lora_rank)
            target.lora_alpha = source.lora_alpha
        if [w.shape for w in source.weights] != [w.shape for w in target.weights]:
            raise ValueError(f"options must not change the weights' shapes, got {options}")
        target.set_weights(source.get_weights())
        if "trainable" not in options:
            target.trainable = source.trainable
            for old, new in zip(source.weights, target.weights, strict=True):
                new.trainable = old.trainable
