"""Decisions that depend on a tensor's values, which cannot be read in a trace or on a GPU."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from blocksparse._backends.choice import backend_of
from blocksparse._backends.interface import Tensor
from blocksparse._keras import private


def known(x: Tensor) -> np.ndarray | None:
    if isinstance(x, (np.ndarray, np.generic)):
        return np.asarray(x)
    return None if private.only_finds_shapes() else backend_of(x).readable(x)


def refuse_or_poison(is_bad: Tensor, message: str) -> list[Tensor]:
    """`is_bad` has a flag for each sample."""
    if (flags := known(is_bad)) is None:
        return [ops.where(is_bad, float("nan"), 1.0)]
    if flags.any():
        raise ValueError(message)
    return []


def with_shortcut(applies: Tensor, shortcut: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """The result of `compute`, which is not run if `applies` says that `shortcut` will do."""
    if (flag := known(applies)) is not None:
        return shortcut if flag else compute()
    if keras.backend.backend() == "torch":  # a branch would wait for the GPU, or break the graph
        return compute()
    # With more axes, XLA may choose a transposed layout for both branches, and copy slowly.
    flat = ops.cond(applies, lambda: ops.ravel(shortcut), lambda: ops.ravel(compute()))
    return ops.reshape(flat, ops.shape(shortcut))
