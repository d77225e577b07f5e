"""Masks, ids and indices as NumPy arrays, where the host can read them all.

Placing a call's rows takes dozens of small ops, and an eager framework spends longer on each than
NumPy does on ten. One piece of code serves both, and takes its `ops` from what it is given.
"""

from typing import Any

import keras
import numpy as np

from blocksparse._backends.interface import Tensor
from blocksparse._keras import values


class _NumPyOps:
    """NumPy as `keras.ops`, for the functions that we use."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def cast(self, x: Any, dtype: str) -> np.ndarray:
        return np.asarray(x).astype(dtype, copy=False)

    def sum(self, x: np.ndarray, axis: int) -> np.ndarray:
        return x.sum(axis, x.dtype)

    def argsort(self, x: np.ndarray, axis: int) -> np.ndarray:
        return x.argsort(axis, kind="stable").astype(np.int32)

    def segment_sum(self, x: np.ndarray, segments: np.ndarray, count: int) -> np.ndarray:
        return np.bincount(segments, x, count)

    def scatter_update(self, old: np.ndarray, at: np.ndarray, new: np.ndarray) -> np.ndarray:
        updated = old.copy()
        updated[tuple(at.T)] = new
        return updated


_NUMPY_OPS = _NumPyOps()


def is_array(x: Any) -> bool:
    return isinstance(x, (np.ndarray, np.generic))


def ops_for(*operands: Any) -> Any:
    return _NUMPY_OPS if all(map(is_array, operands)) else keras.ops


def arrays_or_tensors(*operands: Tensor) -> list[Tensor]:
    """All as NumPy's arrays, or else all as tensors. None and Python's ints stay as they are."""
    arrays = []
    for x in operands:
        if x is not None and not isinstance(x, int):
            x = values.known(x if is_array(x) else keras.ops.convert_to_tensor(x))
            if x is None:
                return [*map(as_tensor, operands)]
        arrays.append(x)
    return arrays


def as_tensor(x: Any) -> Any:
    """Of an array. Anything else stays as it is."""
    return keras.ops.convert_to_tensor(np.asarray(x)) if is_array(x) else x


def shape(x: Tensor) -> tuple[Any, ...]:
    """As `keras.ops.shape`, which runs an op in TensorFlow even if all sizes are known."""
    return tuple(x.shape) if has_known_shape(x) else keras.ops.shape(x)


def has_known_shape(x: Tensor) -> bool:
    return all(isinstance(size, int) for size in x.shape)
