"""All that we use of Keras beyond its documented interface."""

import sys
from collections.abc import Callable
from typing import Any

from keras.src import backend
from keras.src.backend.common import AutocastScope, get_autocast_scope
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.symbolic_scope import in_symbolic_scope


def only_finds_shapes() -> bool:
    return in_symbolic_scope()


def copy_mask(source: Any, target: Any) -> None:
    if (mask := get_keras_mask(source)) is not None:
        set_keras_mask(target, mask)


def casting_weights_as_now() -> Callable[[], Any]:
    """Makes scopes in which a weight is read in the type that it is read in now."""
    dtype = getattr(get_autocast_scope(), "dtype", None)
    return lambda: AutocastScope(dtype)


def wrap_remat(wrapper: Callable[[Any], Any]) -> None:
    """The backend's function, which `keras.remat` and `RematScope` both call."""
    module = backend.ops if hasattr(backend, "ops") else backend.core  # moved in Keras 3.16
    module.remat = wrapper(module.remat)


def never_recompute(layer: Any) -> None:
    layer._remat_mode = None


def was_called(layer: Any) -> bool:
    return layer._called


def is_in_the_file(store: Any) -> bool:
    """With `skip_mismatch`, Keras hands a layer that the file lacks an empty dict's contents."""
    return not isinstance(getattr(store, "_h5_entry_group", None), dict)


def projections(layer: Any) -> dict[str, Any]:
    """Of a built attention layer. `GroupQueryAttention` has no public names for them."""
    return {x: getattr(layer, f"_{x}_dense") for x in ("query", "key", "value", "output")}


def scale(layer: Any) -> float:
    """Of the scores in `MultiHeadAttention`, or else in `GroupQueryAttention`."""
    return getattr(layer, "_inverse_sqrt_key_dim", None) or layer._inverse_sqrt_head_dim


def is_in_a_call_of_keras_2() -> bool:
    utilities = sys.modules.get("tf_keras.src.engine.base_layer_utils")
    return utilities is not None and utilities.call_context().in_call
