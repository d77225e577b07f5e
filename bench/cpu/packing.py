"""Many sequences in one call: documents packed by `cu_seqlens`, and batches of short ones."""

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
# Batches without a layout: the sequences, their length, and whether they have a bias, as in Swin.
LONG, SHORT = (1, 2048, False), [(784, 16, False), (256, 49, False), (256, 49, True)]
SHORT += [(128, 100, False), (64, 200, False)]
SHORT_HEADS = 4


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
    """Causal documents, against a layout that was built for just those."""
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


def _rates(size: int, train: bool) -> dict[tuple[int, int, bool], float]:
    """In GFLOP/s, for the visible scores alone."""
    runs, gflop = {}, {}
    for case in (LONG, *SHORT):
        batch, length, has_bias = case
        arrays = normal_inputs((batch, length, SHORT_HEADS, size))
        bias = torch.randn(1, SHORT_HEADS, length, length) if has_bias else None
        runs[case] = torch_steps.ours(None, arrays, train, bias=bias)
        gflop[case] = (14e-9 if train else 4e-9) * batch * SHORT_HEADS * length**2 * size
    return {case: gflop[case] / seconds for case, seconds in median_seconds(runs).items()}


def _short_sequences(size: int) -> list[Row]:
    forward, training = _rates(size, False), _rates(size, True)
    return [
        {
            "sequences": case[0],
            "tokens": case[1],
            "bias": "yes" if case[2] else "no",
            "head size": size,
            "forward, GFLOP/s": forward[case],
            "forward, × the long one's": forward[case] / forward[LONG],
            "training, GFLOP/s": training[case],
            "training, × the long one's": training[case] / training[LONG],
        }
        for case in forward
    ]


def measure() -> Tables:
    rng = np.random.default_rng(0)
    even = rng.integers(16, 257, DOCUMENTS)
    long_tailed = np.ceil(rng.lognormal(np.log(128), 1, DOCUMENTS)).astype(int)
    return {
        f"{DOCUMENTS} packed documents": [
            _compare(lengths, train) for lengths in (even, long_tailed) for train in (False, True)
        ],
        "Many short sequences": [row for size in (32, 64) for row in _short_sequences(size)],
    }
