"""Causal documents packed by `cu_seqlens`, against a layout that was built for just those."""

from typing import Any

import numpy as np
import torch

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers import torch_steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS

DOCUMENTS, BLOCK_SIZE = 128, 64


def _exact_layout(bounds: np.ndarray) -> bs.Layout:
    starts = bounds[:-1].repeat(np.diff(bounds))  # of each token's document
    first = np.arange(0, bounds[-1], BLOCK_SIZE)
    live = (first <= first[:, None]) & (first + BLOCK_SIZE > starts[first, None])

    def mask(shape: tuple[int, int], head: int, query: int, key: int, block: int) -> Any:
        i, j = np.indices(shape)
        i, j = first[query] + i, first[key] + j
        return (starts[i] <= j) & (j <= i)

    return bs.Layout(live, BLOCK_SIZE, mask)


def _compare(lengths: np.ndarray, train: bool) -> Row:
    bounds = np.append(0, lengths.cumsum())
    bounds[-1] += -bounds[-1] % BLOCK_SIZE  # the exact layout has whole blocks
    longest = int(np.diff(bounds).max())
    arrays = normal_inputs((1, bounds[-1], HEADS, HEAD_SIZE))
    causal = bs.patterns.causal().layout(longest, block_size=BLOCK_SIZE)
    runs = {
        "packed": torch_steps.ours(causal, arrays, train, cu_seqlens=torch.from_numpy(bounds)),
        "exact layout": torch_steps.ours(_exact_layout(bounds), arrays, train),
    }
    check_agreement(runs, 2e-5)
    seconds = median_seconds(runs, rounds=9)
    return {
        "lengths": f"{lengths.min():,} to {longest:,}",
        "tokens": int(bounds[-1]),
        "step": "training" if train else "forward",
        **milliseconds(seconds),
        "packed / exact": seconds["packed"] / seconds["exact layout"],
    }


def measure() -> Tables:
    rng = np.random.default_rng(0)
    even = rng.integers(16, 257, DOCUMENTS)
    long_tailed = np.ceil(rng.lognormal(np.log(128), 1, DOCUMENTS)).astype(int)
    return {
        f"{DOCUMENTS} packed documents": [
            _compare(lengths, train) for lengths in (even, long_tailed) for train in (False, True)
        ]
    }
