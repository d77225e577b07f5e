"""The memory that eager JAX keeps for layouts that are gone. Each length compiles its own code."""

from collections.abc import Callable
from functools import partial

import blocksparse as bs
from bench.harness.memory import peak_bytes
from tools.harness.report import Tables

_WARM_UP, _COUNT = 20, 60


def _make_run() -> Callable[[], None]:
    import jax.numpy as jnp  # here, so that the calling process has no framework

    x = jnp.ones((1, 8, 1, 8))

    def use_and_drop(lengths: range) -> None:
        for length in lengths:
            layout = bs.patterns.causal().layout(8 + length, block_size=8)
            bs.attention(x, x, x, layout).block_until_ready()

    use_and_drop(range(_WARM_UP))
    return partial(use_and_drop, range(_WARM_UP, _WARM_UP + _COUNT))


def measure() -> Tables:
    row = {"layouts": _COUNT, "MB for each": peak_bytes(_make_run) / _COUNT / 1e6}
    return {"Memory that eager JAX keeps for dropped layouts": [row]}
