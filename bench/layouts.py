"""How long layouts and their tables take to build."""

import numpy as np

import blocksparse as bs
from bench.report import Tables
from blocksparse._timing import median_seconds


def measure() -> Tables:
    blocks = np.random.default_rng(0).random((4096, 4096)) < 0.05
    name = "4,096 × 4,096 blocks, 5% live"
    seconds = median_seconds({name: lambda: bs.BlocksparseTransformer(blocks, heads=1)})
    return {"A layout and its three tables": [{"layout": name, "seconds": seconds[name]}]}
