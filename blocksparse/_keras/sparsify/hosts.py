"""Keeps a layer sparse that makes its attention layers in its own code.

Loading runs that code again, which makes dense ones. So such a *host* gets a subclass of its class,
whose config has one more key, and loading converts the same layers again. That is a stored format:

    "sparsified": {"class": the host's own, as Keras names a class, "layers": a plan}

A plan maps each sublayer's key to its plan, or to the settings of an attention layer.
"""

import collections
import functools
import json
from collections.abc import Callable
from typing import Any

import keras

from blocksparse._keras import private, stock
from blocksparse._keras.layer import BlocksparseAttention
from blocksparse._keras.sparsify import conversion, hub

_KEY = "sparsified"
_register = keras.saving.register_keras_serializable("blocksparse", "Sparsified")


def _by_key(layer: Any) -> dict[str, Any]:
    """The sublayers by class and count, since Keras may give them other names in each process."""
    counts, found = collections.Counter[str](), {}
    for x in private.sublayers(layer):
        is_attention = isinstance(x, (*stock.KINDS, BlocksparseAttention))
        kind = "attention" if is_attention else type(x).__name__
        found[f"{kind} {counts[kind]}"] = x
        counts[kind] += 1
    return found


def _plan(layer: Any) -> dict[str, Any]:
    plans = {key: conversion.settings_of(x) or _plan(x) for key, x in _by_key(layer).items()}
    return {key: plan for key, plan in plans.items() if plan}


def _once_built(layer: Any, action: Callable[[], None]) -> None:
    if layer.built:
        return action()
    build = layer.build

    @functools.wraps(build)
    def build_and_act(*args: Any, **kwargs: Any) -> None:
        build(*args, **kwargs)
        vars(layer)["build"] = build
        action()

    vars(layer)["build"] = build_and_act


def _convert(layer: Any, settings: dict[str, Any]) -> None:
    if isinstance(layer, stock.KINDS):  # else its host's config held it, as one of ours
        conversion.convert(layer, conversion.twin_of(layer, None, settings))


def _follow(layer: Any, plan: dict[str, Any]) -> None:
    """A layer may make its sublayers at once, or when it is built."""
    if isinstance(layer, (*stock.KINDS, BlocksparseAttention)):
        return _once_built(layer, lambda: _convert(layer, plan))
    mark(layer)
    vars(layer)["_sparse_plan"] = json.dumps(plan)  # for a config that is taken before the build
    left = dict(plan)

    def follow_those_made() -> None:
        for key, sublayer in _by_key(layer).items():
            if key in left:
                _follow(sublayer, left.pop(key))

    def follow_the_rest() -> None:
        follow_those_made()
        if left:
            raise ValueError(
                f"the saved {type(layer).__name__} had sparse attention in its sublayers "
                f"{list(left)}, but this one has only {list(_by_key(layer))}; load it with the "
                "code that it was saved with"
            )

    follow_those_made()
    _once_built(layer, follow_the_rest)


@_register
class Sparsified(keras.layers.Layer):
    """The first base of each host's class, and what a file names."""

    _own_class: Any = None

    def get_config(self) -> dict[str, Any]:
        own = self._own_class
        with private.as_class(self, own):  # Keras makes no config for a class that overrides this
            config = self.get_config()
        name = {
            "module": own.__module__,
            "class_name": own.__name__,
            "registered_name": keras.saving.get_registered_name(own),
        }
        plan = json.loads(vars(self).get("_sparse_plan", "{}")) | _plan(self)
        return config | {_KEY: {"class": name, "layers": plan}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        stored = config.pop(_KEY)
        if cls is Sparsified:
            layer = keras.saving.deserialize_keras_object(stored["class"] | {"config": config})
        else:
            layer = cls._own_class.from_config(config)
        _follow(layer, stored["layers"])
        return layer

    def __reduce__(self) -> Any:
        """Keras's would name the host's class, which no module has."""
        load, data = super().__reduce__()
        return getattr(keras.layers.Layer, load.__name__), data


@functools.cache
def _subclass(own: type) -> type:
    """It keeps the name, which Keras uses for the paths of weights."""
    fields: dict[str, Any] = {"_own_class": own, "__module__": "blocksparse.keras"}
    if hasattr(own, "save_to_preset"):
        fields["save_to_preset"] = hub.refuse_preset
    subclass = _register(type(own.__name__, (Sparsified, own), fields))
    _register(Sparsified)  # the last one is what the name stands for in a file
    return subclass


def mark(layer: Any) -> None:
    """Keras's own models need nothing, since their configs hold their layers."""
    is_plain = isinstance(layer, keras.Model) and type(layer).__module__.startswith("keras.")
    if not (is_plain or isinstance(layer, Sparsified)):
        private.set_class(layer, _subclass(layer.__class__))
