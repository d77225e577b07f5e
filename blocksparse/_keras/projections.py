"""The layer's weights: the four projections of `MultiHeadAttention`."""

import string
from collections.abc import Sequence
from typing import Any

import keras

from blocksparse._keras import private
from blocksparse._keras.attributes import Sublayer
from blocksparse._keras.settings import Settings

_Shape = Sequence[int | None]


class Projections(Settings):
    query_dense = Sublayer("_query_dense")
    key_dense = Sublayer("_key_dense")
    value_dense = Sublayer("_value_dense")
    output_dense = Sublayer("_output_dense")

    def _projection(self, name: str, shape: _Shape, sizes: Sequence[int | None]) -> Any:
        """From all axes of `shape` after the first two, to `sizes`."""
        inputs, outputs = "yz"[: len(shape) - 2], string.ascii_lowercase[2 : 2 + len(sizes)]
        initializers = {  # copies, or all would draw alike
            key: type(x).from_config(x.get_config()) if hasattr(x, "get_config") else x
            for key, x in self._initializers.items()
        }
        layer = keras.layers.EinsumDense(
            f"ab{inputs},{inputs}{outputs}->ab{outputs}",
            (None, *sizes),
            bias_axes=outputs if self._use_bias else None,
            activity_regularizer=self._activity_penalty,
            dtype=self.dtype_policy,
            trainable=self.trainable,
            name=name,
            **initializers,
            **self._penalties,
        )
        layer.supports_masking = True
        private.never_recompute(layer)  # under a RematScope, the whole call is recomputed already
        layer.build(shape)
        return layer

    def build(self, query_shape: _Shape, value_shape: Any = None, key_shape: Any = None) -> None:
        value_shape = value_shape or query_shape
        shapes = {"query": query_shape, "key": key_shape or value_shape, "value": value_shape}
        for name, shape in shapes.items():
            if len(shape) != 3 or shape[2] is None:
                raise ValueError(f"{name} must be [batch, length, a known width], got {shape}")
        # The names of these attributes are the paths of their weights in a .keras file.
        self._query_dense = self._projection("query", query_shape, (self._heads, self._key_dim))
        self._key_dense = self._projection("key", shapes["key"], (self._key_heads, self._key_dim))
        self._value_dense = self._projection(
            "value", value_shape, (self._key_heads, self._value_dim)
        )
        attended = (None, None, self._heads, self._value_dim)
        sizes = self.compute_output_shape(query_shape)[2:]
        self._output_dense = self._projection("attention_output", attended, sizes)
        self._set_rules(self._rules)

    def compute_output_shape(
        self, query_shape: _Shape, value_shape: Any = None, key_shape: Any = None
    ) -> tuple[int | None, ...]:
        return (*query_shape[:2], *(self._output_sizes or query_shape[2:]))
