"""TensorFlow behind the frameworks' interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf

from blocksparse._backends.interface import Backend, Tables
from blocksparse._backends.tensorflow.calls import call
from blocksparse._backends.tensorflow.constants import constants
from blocksparse._layout import Layout


class _TensorFlow(Backend):
    math = tf

    def convert(self, value: Any) -> tf.Tensor:
        return value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value)

    def cast(self, x: tf.Tensor, dtype: str) -> tf.Tensor:
        return x if x.dtype.name == dtype else tf.cast(x, dtype)

    def constant(self, x: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(x)

    def readable(self, x: tf.Tensor) -> np.ndarray | None:
        is_on_gpu = not tf.is_symbolic_tensor(x) and "GPU" in x.backing_device
        return None if is_on_gpu else tf.get_static_value(x)

    def unsigned_ids(self, x: tf.Tensor) -> tf.Tensor:
        if x.dtype == tf.int32:  # unlike a cast, this leaves them where they lie
            return tf.bitcast(x, tf.uint32)
        return tf.cast(tf.clip_by_value(tf.cast(x, tf.int64), -1, tf.int32.max), tf.uint32)

    def signed_ids(self, x: tf.Tensor) -> tf.Tensor:
        return tf.bitcast(x, tf.int32)

    def tables(self, layout: Layout, tables: Tables) -> Mapping[str, tf.Tensor]:
        return constants(layout, tables)

    def run(
        self,
        op: str,
        inputs: Mapping[str, tf.Tensor],
        attributes: Mapping[str, Any],
        labels: Mapping[str, str],
        wanted: int,
    ) -> Sequence[tf.Tensor]:
        return tf.nest.flatten(call(op, inputs, attributes, labels))

    def shape(self, x: tf.Tensor) -> list[Any] | None:
        return None if x.shape.rank is None else x.shape.as_list()

    def reshape(self, x: tf.Tensor, shape: Sequence[Any]) -> tf.Tensor:
        return tf.reshape(x, shape)

    def flatten(self, x: tf.Tensor) -> tf.Tensor:
        return x if x.shape.rank == 1 else tf.reshape(x, [-1])

    def any_along_rows(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_any(x, -1)

    def total(self, x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(x)

    def take(self, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return tf.gather(x, indices)

    def size(self, x: tf.Tensor, axis: int) -> tf.Tensor:
        return tf.shape(x, tf.int64)[axis]

    def known_integers(self, value: Any) -> int | np.ndarray | None:
        if isinstance(value, tf.Tensor) and tf.config.list_physical_devices("GPU"):
            value = self.readable(value)
        return super().known_integers(value)


TENSORFLOW = _TensorFlow()
