"""The layer's public attributes. An assignment to one takes effect or raises."""

from collections.abc import Iterable
from typing import Any

import keras

from blocksparse._keras import private


class Attribute:
    """Reads a private field of the layer. `setter` names the method that takes a new value."""

    def __init__(self, field: str, setter: str | None = None) -> None:
        self.field, self.setter = field, setter

    def __get__(self, layer: Any, _: type | None = None) -> Any:
        return self if layer is None else getattr(layer, self.field)


class Sublayer(Attribute):
    """Hidden from `dir`, since Keras would store the weights under this name, not the field's."""


class Shadowable(Attribute):
    """A subclass may use the name for a value of its own, as it could in earlier releases."""


class WithAttributes(keras.layers.Layer):
    def __setattr__(self, name: str, value: Any) -> None:
        # Not in a property's setter, since PyTorch bypasses those when the value is a layer.
        attribute = getattr(type(self), name, None)
        is_of_a_user = type(self).__module__ != "blocksparse.keras"
        if not isinstance(attribute, Attribute) or (
            isinstance(attribute, Shadowable) and is_of_a_user
        ):
            super().__setattr__(name, value)
        elif value == getattr(self, name, None):
            return
        elif attribute.setter is None:
            raise AttributeError(f"{name} cannot be assigned; make a new layer")
        elif private.was_called(self):
            raise AttributeError(
                f"{name} cannot be assigned after the layer's first call, since compiled functions "
                "would keep the old value; make a new layer, and copy the weights with set_weights"
            )
        else:
            getattr(self, attribute.setter)(value)

    def __dir__(self) -> Iterable[str]:
        names = super().__dir__()
        return [x for x in names if not isinstance(getattr(type(self), x, None), Sublayer)]
