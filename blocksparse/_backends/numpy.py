"""Runs an op on NumPy arrays, with no framework."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from blocksparse import _kernels
from blocksparse._backends.ops import OPS


def default_threads() -> int:
    return len(os.sched_getaffinity(0))


def view(array: np.ndarray) -> tuple[Any, ...]:
    whole = array.dtype.name, array.shape, array.ctypes.data
    if array.flags.c_contiguous:
        return whole
    return *whole, [stride // array.itemsize for stride in array.strides]


def _readable(array: np.ndarray, may_have_strides: bool) -> np.ndarray:
    """The array itself if the kernels can read it where it lies, else a copy."""
    in_place = (
        may_have_strides
        and array.flags.aligned
        and array.strides[-1:] == (array.itemsize,)
        and all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    )
    return array if in_place else np.require(array, requirements=["C", "A"])


def run(
    op: str,
    inputs: Mapping[str, np.ndarray],
    attributes: Mapping[str, float | str],
    threads: int | None = None,
    isa: str | None = None,
    kernels: ModuleType = _kernels,
) -> list[np.ndarray]:
    strided = OPS[op].strided_inputs if op in OPS else ()
    arrays = {name: _readable(np.asarray(x), name in strided) for name, x in inputs.items()}
    views = {name: view(array) for name, array in arrays.items()}
    outputs = [np.empty(shape, dtype) for dtype, shape in kernels.infer(op, views, attributes, {})]
    threads = threads or default_threads()
    kernels.run_cpu(op, views, attributes, [view(output) for output in outputs], threads, isa)
    return outputs
