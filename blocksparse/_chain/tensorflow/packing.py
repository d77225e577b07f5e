"""Packed tensors to and from dense score matrices, as gathers, which have gradients."""

from typing import Any

import numpy as np
import tensorflow.compat.v2 as tf

from blocksparse._backends.tensorflow.backend import TENSORFLOW
from blocksparse._backends.tensorflow.constants import constants
from blocksparse._chain.tables import tables_of
from blocksparse._chain.tensorflow import arguments
from blocksparse._layout import Layout


def _places(layout: Layout) -> dict[str, np.ndarray]:
    """The row-major index of each packed block. A spare one gets one past the last index."""
    tables, grid = tables_of(layout), layout._grid
    index = tables.nt_lut.astype(np.int64) @ [grid.k_blocks, 1]
    return {"places": np.where(tables.used, index, grid.q_blocks * grid.k_blocks)}


def _ids(layout: Layout) -> dict[str, np.ndarray]:
    """The id of each block, row-major. A block that is not live gets one past the last id."""
    places, grid = _places(layout)["places"], layout._grid
    ids = np.full((grid.heads, grid.q_blocks * grid.k_blocks + 1), places.shape[1])
    np.put_along_axis(ids, places, np.arange(places.shape[1]), axis=1)
    return {"ids": ids[:, :-1]}


def _gather_blocks(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """[batch, heads, n, b, b] by indices [1 or heads, m], of which n gives a block of 0."""
    if indices.shape[1] == 0:  # the gradient of an empty gather fails on an empty batch
        return x[:, :, :0]
    x = tf.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0), (0, 0)])
    _, heads, count, size, _ = x.shape.as_list()
    first = count * tf.range(heads, dtype=tf.int64)[:, None]
    return tf.gather(tf.reshape(x, [-1, heads * count, size, size]), first + indices, axis=1)


def to_dense(layout: Layout, heads: int, x: Any) -> tf.Tensor:
    grid, size = layout._grid, layout.block_size
    shape = [None, heads, tables_of(layout).nt_lut.shape[1], size, size]
    meaning = "[batch, heads, blocks, block_size, block_size]"
    x = arguments.with_shape("x", TENSORFLOW.floats("x", x), shape, meaning)
    x = _gather_blocks(x, constants(layout, _ids)["ids"])
    x = tf.transpose(tf.reshape(x, [-1, grid.k_blocks, size, size]), [0, 2, 1, 3])
    x = tf.reshape(x, [-1, heads, grid.q_blocks * size, grid.k_blocks * size])
    return x[:, :, : grid.q_len, : grid.k_len]


def from_dense(layout: Layout, heads: int, x: Any) -> tf.Tensor:
    grid, size = layout._grid, layout.block_size
    shape = [None, heads, grid.q_len, grid.k_len]
    x = arguments.with_shape("x", TENSORFLOW.floats("x", x), shape, "[batch, heads, q_len, k_len]")
    x = tf.pad(x, [(0, 0), (0, 0), (0, -grid.q_len % size), (0, -grid.k_len % size)])
    x = tf.transpose(tf.reshape(x, [-1, size, grid.k_blocks, size]), [0, 2, 1, 3])
    x = tf.reshape(x, [-1, heads, grid.q_blocks * grid.k_blocks, size, size])
    return _gather_blocks(x, constants(layout, _places)["places"])
