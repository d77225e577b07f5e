"""What the fused CUDA kernels do, by the emulator's counters. These are not timings."""

from typing import Any

import numpy as np

from blocksparse import Layout
from blocksparse._measure.kernel_calls import attention_calls
from tools import emulator
from tools.cases.attention import Selected, fused
from tools.cases.inputs import normal
from tools.harness.report import Tables
from tools.harness.workloads import standard

KINDS = {"mma.sync": 8, "wgmma": 9}  # the compute capability that gives each, where a call suits it


def forward_counts(layout: Layout, head_size: int, kind: str) -> dict[str, float]:
    call = attention_calls(layout, 1, 1, 1, head_size, "bfloat16")["fused_forward"]
    counters = emulator.count(*call[:3], compute_capability=KINDS[kind])
    return {
        "matrix work / live work": counters.matrix_flops / call.work,
        "bytes / FLOP": sum(counters.global_bytes.values()) / call.work,
        "bank conflicts": counters.bank_conflicts,
    }


def per_query_counts(
    block_size: int, tokens: int, blocks: int, heads: int = 16, id_heads: int = 1
) -> dict[str, float]:
    """Causal, with one key head. Each query has its own block and random earlier ones.

    Work is in units of the two products forward, and the five backward, over the visible scores.
    """
    size, i = 64, np.arange(tokens)[:, None, None]
    own = i // block_size
    draws = np.random.default_rng(0).random((tokens, id_heads, tokens // block_size))
    numbers = np.arange(draws.shape[2])
    ids = np.where(numbers == own, -1, draws + (numbers > own)).argsort()[..., :blocks]
    visible = (i + 1 - ids * block_size).clip(0, block_size).sum() * heads // id_heads
    queries, keys = (1, tokens, heads, size), (1, tokens, 1, size)
    flops = []

    def counted(*call: Any) -> Any:
        emulator.controls().take_counters()
        results = emulator.run(*call)
        flops.append(emulator.controls().take_counters().matrix_flops)
        return results

    inputs = normal(0, queries, keys, keys, queries, dtype="bfloat16")
    fused(counted, Selected(ids[None], block_size, True, True), *inputs)
    product = 2 * size * visible
    return {"forward": flops[0] / (2 * product), "backward": flops[1] / (5 * product)}


def measure() -> Tables:
    tables: Tables = {
        f"The CUDA forward kernel in bfloat16 at head size {size}, {kind}": [
            {"workload": name, **forward_counts(layout, size, kind)}
            for name, layout in standard().items()
        ]
        for size in (64, 128)
        for kind in KINDS
    }
    tables["Matrix work / visible work, with 8 blocks for each of 2,048 queries"] = [
        {"block": size, "heads to a key head": heads, **per_query_counts(size, 2048, 8, heads)}
        for heads in (1, 2, 16)
        for size in (8, 16, 32, 64)
    ]
    return tables
