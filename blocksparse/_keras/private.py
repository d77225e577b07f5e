"""All that we use of Keras, and of TensorFlow's checkpoints, beyond the documented interface."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras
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


class WithNoteInCheckpoints:
    """For a layer, which `tf.train.Checkpoint` restores without calling any public method.

    The note is the name of an empty child. A variable would fail `assert_consumed` on a checkpoint
    that lacks it, and TensorFlow would not tell the layer that it is missing.
    """

    def _note(self) -> str:
        raise NotImplementedError

    def _meet_in_checkpoint(self, names: list[str]) -> None:
        """Called for each child of the stored layer, with the names so far. The note is first."""
        raise NotImplementedError

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(*args, **kwargs)  # type: ignore[misc]
        empty = vars(self).setdefault("_empty_child", sys.modules["tensorflow"].Module())
        return {self._note(): empty, **children}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if cached_dependencies is not None:  # only a restore passes it, a new one for each layer
            names = cached_dependencies.setdefault(WithNoteInCheckpoints, [])
            names.append(name)
            self._meet_in_checkpoint(names)
        return super()._lookup_dependency(name, cached_dependencies)  # type: ignore[misc]


def are_of_dense_attention(names: list[str]) -> bool:
    """Of a stored layer's children, up to `_output_dense`."""
    return {"_softmax", "_dropout_layer"} <= set(names)


def projections(layer: Any) -> dict[str, Any]:
    """Of a built attention layer. `GroupQueryAttention` has no public names for them."""
    return {x: getattr(layer, f"_{x}_dense") for x in ("query", "key", "value", "output")}


def scale(layer: Any) -> float:
    """Of the scores in `MultiHeadAttention`, or else in `GroupQueryAttention`."""
    return getattr(layer, "_inverse_sqrt_key_dim", None) or layer._inverse_sqrt_head_dim


def seed_generator(layer: Any) -> Any:
    """Of a built attention layer that has dropout."""
    return layer._dropout_layer.seed_generator


def sublayers(layer: Any) -> list[Any]:
    return layer._flatten_layers(include_self=False, recursive=False)


def set_class(layer: Any, kind: type) -> None:
    object.__setattr__(layer, "__class__", kind)


@contextlib.contextmanager
def as_class(layer: Any, kind: type) -> Iterator[None]:
    own = type(layer)
    set_class(layer, kind)
    try:
        yield
    finally:
        set_class(layer, own)


def turn_into(layer: Any, twin: Any) -> None:
    """Gives `layer` the class and the fields of `twin`, and what Keras has noted of its `call`.

    It keeps what any layer has: its name, type, sublayers, weights and place in a graph.
    """
    kept = vars(keras.layers.Layer(name="plain")).keys()
    for name, value in vars(twin).items():
        is_own = name not in kept and not name.startswith("_self_")  # TensorFlow's checkpoints
        if is_own or name.startswith(("_call_", "call_")):
            vars(layer)[name] = value
    set_class(layer, type(twin))


def forget_compiled_functions(model: Any) -> None:
    """The last is KerasHub's."""
    for name in "train_function", "test_function", "predict_function", "generate_function":
        if getattr(model, name, None) is not None:
            setattr(model, name, None)


def is_in_a_call_of_keras_2() -> bool:
    utilities = sys.modules.get("tf_keras.src.engine.base_layer_utils")
    return utilities is not None and utilities.call_context().in_call
