"""The layer's public attributes. An assignment to one takes effect or raises."""

from collections.abc import Iterable
from typing import Any

import keras


class Attribute:
    """Reads a private field of the layer.

    Args:
        kinds: the types of its values. While a subclass is constructed or built, it may use the
            name for a value of another type, such as a `Dropout` layer for `dropout`.
        setter: the name of the layer's method that takes a new value, if there is one.
    """

    def __init__(self, field: str, *kinds: type, setter: str | None = None) -> None:
        self.field, self.kinds, self.setter = field, kinds, setter

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner = owner

    def __get__(self, layer: Any, _: type | None = None) -> Any:
        return self if layer is None else getattr(layer, self.field)


class WithAttributes(keras.layers.Layer):
    def __setattr__(self, name: str, value: Any) -> None:
        attribute = getattr(type(self), name, None)
        if not isinstance(attribute, Attribute) or name in vars(self):
            super().__setattr__(name, value)
        elif self._is_a_subclass_own(attribute, value):
            super().__setattr__(name, value)
            self.__dict__.setdefault(name, value)  # PyTorch keeps a layer where `__get__` hides it
        elif not isinstance(value, attribute.kinds) or value != getattr(self, name):
            self._assign(name, attribute.setter, value)

    def _is_a_subclass_own(self, attribute: Attribute, value: Any) -> bool:
        if type(self) is attribute.owner or getattr(self, "built", False):
            return False
        return not (isinstance(value, attribute.kinds) and hasattr(self, attribute.field))

    def _assign(self, name: str, setter: str | None, value: Any) -> None:
        if setter is None:
            raise AttributeError(f"{name} cannot be assigned; make a new layer")
        if self._called:
            raise AttributeError(
                f"{name} cannot be assigned after the layer's first call, since compiled functions "
                "would keep the old value; make a new layer, and copy the weights with set_weights"
            )
        getattr(self, setter)(value)

    def __dir__(self) -> Iterable[str]:
        # Keras stores a sublayer under the first name that it finds here, and files have the
        # private ones.
        def is_another_name(name: str) -> bool:
            attribute = getattr(type(self), name, None)
            return isinstance(attribute, Attribute) and not attribute.kinds

        return [x for x in super().__dir__() if x in vars(self) or not is_another_name(x)]
