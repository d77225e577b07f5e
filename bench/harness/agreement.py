"""Random inputs, and the check that what is timed computes the same thing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

TOLERANCES = {"float32": 2e-5, "bfloat16": 1.5e-2}


def normal_inputs(shape: Sequence[int], dtype: Any = np.float32) -> list[np.ndarray]:
    """q, k, v and the gradient of the output."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for _ in range(4)]


def _float64(x: Any) -> np.ndarray:
    return np.asarray(x.float().cpu().numpy() if hasattr(x, "is_cuda") else x).astype(float)


def check_agreement(runs: Mapping[str, Callable[[], Sequence[Any]]], tolerance: float) -> None:
    (first, expected), *others = ((name, run()) for name, run in runs.items())
    for name, results in others:
        for one, other in zip(expected, results, strict=True):
            want, got = _float64(one), _float64(other)
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            if not error <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.2g}")
