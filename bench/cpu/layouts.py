"""How long layouts and their tables take to build."""

import tracemalloc
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables

WINDOW = P.parse("causal() & (window(512, 0) | sinks(4))")


def _peak_megabytes(run: Callable[[], object]) -> float:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _rows(runs: Mapping[str, Callable[[], object]]) -> list[Row]:
    seconds = median_seconds(runs, rounds=3)
    return [
        {"layout": name, "seconds": seconds[name], "peak MB": _peak_megabytes(run)}
        for name, run in runs.items()
    ]


def _hunyuan_video() -> P.Pattern:
    """As many heads have each window as in a layer of FastVideo's published strategy."""
    grid, tile, video = (30, 48, 80), (6, 8, 8), 30 * 48 * 80
    windows = [(5, 3, 3)] * 16 + [(1, 6, 10)] * 4 + [(5, 1, 10)] * 2 + [(3, 3, 5), (5, 6, 1)]
    kernels = ([tiles * size for tiles, size in zip(x, tile, strict=True)] for x in windows)
    heads = (P.neighborhood(grid, x, border="shift", stride=tile, suffix=256) for x in kernels)
    return P.per_head(*heads) | ~(P.block_diagonal(video) & P.sinks(video))


def reordered() -> dict[str, Callable[[], object]]:
    strides = [P.strided(2 * n + 8) for n in range(32)]
    with_windows = [stride | P.window(16 * (n + 1), 0) for n, stride in enumerate(strides)]
    with_sinks = [P.strided(n + 3) | P.window(8 * n + 8, 0) | P.sinks(n + 1) for n in range(32)]
    cases = {
        "HunyuanVideo's 24 heads": (_hunyuan_video(), 115_456),
        "32 heads, each with its own stride": (P.causal() & P.per_head(*strides), 4096),
        "the same, each with its own window too": (P.causal() & P.per_head(*with_windows), 4096),
        "with their own strides, windows and sinks": (P.causal() & P.per_head(*with_sinks), 4096),
    }
    return {
        f"{name}, {length:,} tokens": partial(pattern.layout, length, reorder=True)
        for name, (pattern, length) in cases.items()
    }


def measure() -> Tables:
    blocks = np.random.default_rng(0).random((4096, 4096)) < 0.05

    def window(length: int) -> Callable[[], object]:
        return lambda: bs.BlocksparseTransformer(WINDOW.layout(length, block_size=32))

    runs = {
        "4,096 × 4,096 blocks, 5% live": lambda: bs.BlocksparseTransformer(blocks, heads=1),
        **{f"{WINDOW}, {n:,} tokens": window(n) for n in (2**20 // 10, 2**20, 10 * 2**20)},
    }
    return {"A layout and its three tables": _rows(runs), "A reordered layout": _rows(reordered())}
