"""Causal attention with no other sparsity, which suits the dense peers best."""

from collections.abc import Callable
from typing import Any

import numpy as np

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers import torch_steps
from bench.peers.engines import engines
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS


def _in_pytorch(arrays: list[np.ndarray], train: bool) -> dict[str, Callable[[], Any]]:
    layout = bs.patterns.causal().layout(arrays[0].shape[1], block_size=64)
    return {
        "ours": torch_steps.ours(layout, arrays, train),
        "SDPA": torch_steps.step(torch_steps.causal, arrays, train),
    }


def _training(length: int) -> Row:
    heads, rounds = (HEADS, 15) if length <= 2048 else (HEADS, 7) if length <= 4096 else (2, 3)
    runs = _in_pytorch(normal_inputs((1, length, heads, HEAD_SIZE)), train=True)
    check_agreement(runs, 2e-5)
    seconds = median_seconds(runs, rounds)
    ratio = seconds["SDPA"] / seconds["ours"]
    return {"tokens": length, "heads": heads, **milliseconds(seconds), "× SDPA": ratio}


def _forward(length: int, size: int) -> Row:
    arrays = normal_inputs((1, length, HEADS, size))
    runs = _in_pytorch(arrays, train=False) | engines(*arrays[:3])
    check_agreement(runs, 2e-5)
    seconds = median_seconds(runs)
    ratios = {f"× {name}": seconds[name] / seconds["ours"] for name in runs if name != "ours"}
    return {"tokens": length, "size": size, **milliseconds(seconds), **ratios}


def measure() -> Tables:
    shapes = [(256, HEAD_SIZE), (1024, HEAD_SIZE), (4096, HEAD_SIZE), (2048, 128)]
    return {
        "Dense causal forward in float32": [_forward(*shape) for shape in shapes],
        "Dense causal training in float32": [_training(2**n) for n in (6, *range(8, 16))],
    }
