"""The six layouts on which speed is stated. Each runs with batch 1 and 8 heads of size 64."""

from typing import Any

import numpy as np

import blocksparse as bs
from blocksparse._chain.tables import live_scores

HEADS, HEAD_SIZE = 8, 64


def _causal(blocks: np.ndarray, size: int) -> bs.Layout:
    def mask(shape: tuple[int, int], head: int, query: int, key: int, block: int) -> Any:
        return np.tri(size, dtype=bool) if query == key else np.ones(shape, bool)

    return bs.Layout(np.tril(blocks), size, mask)


def _bigbird(count: int, rng: np.random.Generator) -> np.ndarray:
    query, key = np.indices((count, count))
    blocks = (np.minimum(query, key) < 2) | (np.abs(query - key) < 2)
    for row in range(2, count):
        blocks[row, rng.choice(key[row, ~blocks[row]], 3, replace=False)] = True
    return blocks


def _random(count: int, rng: np.random.Generator) -> np.ndarray:
    return np.eye(count, dtype=bool) | (rng.random((count, count)) < 0.1)


def standard() -> dict[str, bs.Layout]:
    rng = np.random.default_rng(0)
    query, key = np.indices((128, 128))
    return {
        "fixed": _causal((query // 4 == key // 4) | (key % 4 == 3), 32),
        "window": _causal(query - key <= 8, 64),
        "bigbird": bs.Layout(_bigbird(64, rng), 64),
        "causal": _causal(np.ones((32, 32), bool), 64),
        "random16": bs.Layout(_random(256, rng), 16),
        "random8": bs.Layout(_random(512, rng), 8),
    }


def forward_gflop(layout: bs.Layout, heads: int = HEADS, size: int = HEAD_SIZE) -> float:
    """The useful work: two matmuls over the live blocks."""
    return 4e-9 * size * live_scores(layout, heads)


def training_gflop(layout: bs.Layout) -> float:
    """The backward pass has five more, one of which recomputes the scores."""
    return 3.5 * forward_gflop(layout)
