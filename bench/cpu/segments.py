"""Causal documents that are told apart by `segment_ids`, against the same by `cu_seqlens`."""

import numpy as np
import torch

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers import torch_steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE

HEADS, BLOCK_SIZE = 4, 64


def compare(tokens: int, shortest: int, longest: int, train: bool) -> Row:
    ends = np.random.default_rng(0).integers(shortest, longest + 1, tokens // shortest).cumsum()
    bounds = torch.tensor([0, *ends[ends < tokens], tokens])
    ids = torch.repeat_interleave(bounds.diff())[None]
    arrays = normal_inputs((1, tokens, HEADS, HEAD_SIZE))
    short, long = (bs.patterns.causal().layout(n, block_size=BLOCK_SIZE) for n in (longest, tokens))
    runs = {
        "cu_seqlens": torch_steps.ours(short, arrays, train, cu_seqlens=bounds),
        "a causal layout": torch_steps.ours(long, arrays, train, segment_ids=ids),
        "causal=True": torch_steps.ours(None, arrays, train, segment_ids=ids, causal=True),
    }
    check_agreement(runs, 2e-5)
    seconds = median_seconds(runs, rounds=5)
    return {
        "tokens": tokens,
        "documents": f"{shortest:,} to {longest:,}",
        "step": "training" if train else "forward",
        **milliseconds(seconds),
        "slowest / cu_seqlens": max(seconds.values()) / seconds["cu_seqlens"],
    }


def measure() -> Tables:
    cases = [(8192, 256, 384), (98304, 256, 384), (16384, 2048, 4096)]
    return {"segment_ids": [compare(*case, train) for case in cases for train in (False, True)]}
