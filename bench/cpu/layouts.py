"""How long layouts and their tables take to build."""

import tracemalloc
from collections.abc import Callable

import numpy as np

import blocksparse as bs
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Tables

WINDOW = bs.patterns.parse("causal() & (window(512, 0) | sinks(4))")


def _peak_megabytes(run: Callable[[], object]) -> float:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def measure() -> Tables:
    blocks = np.random.default_rng(0).random((4096, 4096)) < 0.05

    def window(length: int) -> Callable[[], object]:
        return lambda: bs.BlocksparseTransformer(WINDOW.layout(length, block_size=32))

    runs = {
        "4,096 × 4,096 blocks, 5% live": lambda: bs.BlocksparseTransformer(blocks, heads=1),
        **{f"{WINDOW}, {n:,} tokens": window(n) for n in (2**20 // 10, 2**20, 10 * 2**20)},
    }
    seconds = median_seconds(runs, rounds=3)
    return {
        "A layout and its three tables": [
            {"layout": name, "seconds": seconds[name], "peak MB": _peak_megabytes(run)}
            for name, run in runs.items()
        ]
    }
