"""What makes the Keras layer treat its arguments alike on each of Keras's backends.

A poison is a factor for each sample's results, NaN or 1, for bad values that cannot be read.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from blocksparse import _checks
from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor
from blocksparse._fused.arguments import segment_pair
from blocksparse._keras import host, private
from blocksparse._keras.values import known

_BACKENDS = ("tensorflow", "torch", "jax")


def check_backend() -> None:
    backend = keras.backend.backend()
    if backend not in _BACKENDS:
        raise NotImplementedError(
            f"BlocksparseAttention does not support the Keras backend '{backend}'. "
            f"Set KERAS_BACKEND to one of {', '.join(_BACKENDS)}."
        )


def refuse_keras_2(inputs: Any) -> None:
    """A Keras 2 model would call the layer as a plain function."""
    if "tf_keras" in sys.modules and (
        private.is_in_a_call_of_keras_2()
        or any(type(x).__module__.startswith("tf_keras.") for x in keras.tree.flatten(inputs))
    ):
        raise TypeError(
            "BlocksparseAttention is a Keras 3 layer, and a Keras 2 (tf_keras) model would neither "
            "train nor save its weights. Build the model with `import keras`, or call "
            "blocksparse.attention in a tf_keras layer of your own."
        )


def cast_once(layer: Any, x: Any) -> Any:
    """As Keras casts each input of `layer`. Doing so twice would make two tensors of one."""
    if isinstance(x, keras.KerasTensor):
        return x
    cast = layer.dtype_policy.convert_input(x, layer.autocast, layer.input_dtype)
    if cast is not x:
        private.copy_mask(x, cast)
    return cast


def has_made_up_lengths() -> bool:
    """On PyTorch, Keras finds a block's output shape by calling it with 83 for unknown sizes."""
    return keras.backend.backend() == "torch" and private.only_finds_shapes()


def is_in_a_lasting_trace(x: Tensor) -> bool:
    """PyTorch's compiler looks at a layer's attributes again before each call, unlike these two."""
    if keras.backend.backend() == "torch" or private.only_finds_shapes():
        return False
    if keras.backend.backend() == "jax":
        return isinstance(x, sys.modules["jax"].core.Tracer)
    return not sys.modules["tensorflow"].executing_eagerly()


def is_rolling(cache: Sequence[Tensor]) -> bool:
    return len(cache) == 5


def check_cache(cache: Any, index: Any, segment_ids: Any, mask: Any, wants_scores: bool) -> None:
    if (cache is None) != (index is None):
        raise ValueError("cache and cache_update_index go together, but only one was given")
    if cache is None:
        return
    if not isinstance(cache, tuple | list) or len(cache) not in (3, 4, 5):
        raise TypeError("cache must come from empty_cache, or from an earlier call")
    by_rows = {"attention_mask": mask, "segment_ids": segment_ids}
    for name, x in (by_rows | {"return_attention_scores": wants_scores or None}).items():
        if x is not None and is_rolling(cache):
            raise ValueError(f"{name} cannot be given with a rolling cache, whose keys move")
    if segment_ids is not None and not isinstance(segment_ids, tuple | list):
        raise ValueError(
            "with a cache, segment_ids must be a pair: for the queries, and for the cache"
        )


def for_each_row(name: str, x: Tensor, like: Tensor) -> Tensor:
    """Checks that `x` is `[batch, length]`, which the op cannot do once it is moved."""
    got, want = tuple(x.shape), tuple(like.shape[:2])
    if len(got) != 2 or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(got, want, strict=True)
    ):
        raise ValueError(f"{name} must be [batch, length] = {list(want)}, got shape {got}")
    if host.has_known_shape(x) and host.has_known_shape(like):
        return x
    return ops.reshape(x, ops.shape(like)[:2])


def ids_of(segment_ids: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """For the queries and the keys. One tensor stays one."""
    pair = segment_pair(segment_ids)
    q_ids, k_ids = (
        for_each_row("segment_ids", backend_of(x).integers("segment_ids", ids), x)
        for ids, x in zip(pair, (q, k), strict=True)
    )
    return q_ids, q_ids if pair[0] is pair[1] else k_ids


def all_of(like: Tensor, **masks: Tensor) -> Tensor:
    """Of those that are not None."""
    given = [for_each_row(name, x, like) for name, x in masks.items() if x is not None]
    return functools.reduce(host.ops_for(*given).logical_and, given) if given else None


def are_as_long(query: Tensor, value: Tensor) -> bool:
    """As far as is known in a trace."""
    return value is query or (isinstance(n := query.shape[1], int) and n == value.shape[1])


def no_padding(real_queries: Tensor, real_keys: Tensor) -> Tensor:
    """In self-attention, padding is hidden as a key, and is not known to be real as a query."""
    if real_queries is None or real_keys is None:
        return real_keys
    return host.ops_for(real_keys).logical_or(real_queries, real_keys)


def flags_and_poison(name: str, mask: Tensor) -> tuple[Tensor, Tensor]:
    """As the backends' method, for a Keras mask, which may be None or hold floats."""
    if mask is None:
        return None, None
    mask = ops.convert_to_tensor(mask)
    backend = backend_of(mask)
    if keras.backend.is_float_dtype(mask.dtype):
        if (values := backend.readable(mask)) is not None:
            _checks.refuse_additive(name, values)
        mask = ops.where(mask < 0, -1, ops.cast(ops.not_equal(mask, 0), "int32"))
    return backend.flags_and_poison(name, mask)


def start_and_poison(index: Tensor, last: Any, like: Tensor = None) -> tuple[Tensor, Tensor]:
    """An int32 index from 0 to `last`, and NaN for each sample whose own may have been outside.

    The frameworks would drop such a write, or wrap it around. The index is an array if `like` is.
    """
    name, ops = "cache_update_index", host.ops_for(like)
    if isinstance(index, int) and isinstance(last, int):
        return ops.cast(_checks.whole_number(name, index, 0, last), "int32"), None
    index = index if host.is_array(like) else ops.convert_to_tensor(index)
    indices = known(index) if isinstance(last, int) else None
    if indices is not None:
        for value in indices.flat:
            _checks.whole_number(name, int(value), 0, last)
        return ops.cast(index, "int32"), None
    # float32 holds every position exactly, and no integer wraps around in it.
    wanted = ops.cast(index, "float32")
    start = ops.maximum(ops.minimum(wanted, ops.cast(last, "float32")), 0)
    fits = ops.logical_and(ops.equal(start, wanted), ops.greater_equal(last, 0))
    return ops.cast(start, "int32"), ops.where(fits, 1.0, float("nan"))


def poisoned(x: Tensor, poisons: Sequence[Tensor]) -> Tensor:
    for poison in poisons:
        x = backend_of(x).poisoned(x, poison)
    return x
