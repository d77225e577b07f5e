"""What the CUDA forward kernel does, by the emulator's counters. These are not timings."""

import numpy as np

from bench.report import Tables
from bench.workloads import standard
from blocksparse import Layout
from blocksparse._measure.kernel_calls import attention_calls
from tests import emulator
from tests.support.attention_cases import Selected, fused
from tests.support.inputs import normal


def forward_counts(layout: Layout, head_size: int) -> dict[str, float]:
    call = attention_calls(layout, 1, 1, 1, head_size, "bfloat16")["fused_forward"]
    counters = emulator.count(*call[:3])
    return {
        "matrix work / live work": counters.matrix_flops / call.work,
        "bytes / FLOP": sum(counters.global_bytes.values()) / call.work,
        "bank conflicts": counters.bank_conflicts,
    }


def per_query_counts(block_size: int, tokens: int, blocks: int) -> dict[str, float]:
    """Causal, with 16 heads to a key head. Each query has its own block and random earlier ones."""
    heads, size, i = 16, 64, np.arange(tokens)
    own = i[:, None] // block_size
    draws = np.random.default_rng(0).random((tokens, tokens // block_size))
    numbers = np.arange(draws.shape[1])
    ids = np.where(numbers == own, -1, draws + (numbers > own)).argsort()[:, :blocks]
    visible = (i[:, None] + 1 - ids * block_size).clip(0, block_size).sum()
    inputs = normal(0, (1, tokens, heads, size), *[(1, tokens, 1, size)] * 2, dtype="bfloat16")
    emulator.controls().take_counters()
    fused(emulator.run, Selected(ids[None, :, None], block_size, True, True), *inputs)
    flops = emulator.controls().take_counters().matrix_flops
    return {"matrix work / visible work": flops / (4 * size * heads * visible)}


def measure() -> Tables:
    tables: Tables = {
        f"The CUDA forward kernel in bfloat16 at head size {size}": [
            {"workload": name, **forward_counts(layout, size)}
            for name, layout in standard().items()
        ]
        for size in (64, 128)
    }
    tables["With 16 blocks for each of 2,048 queries, and 16 heads to a key head"] = [
        {"block": size, **per_query_counts(size, 2048, 16)} for size in (16, 64)
    ]
    return tables
