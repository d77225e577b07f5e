"""How evenly the fused CUDA kernels' thread blocks fill an H100. A simulation, not a timing."""

import heapq
from collections.abc import Sequence

from blocksparse import Layout, patterns
from blocksparse._backends.ops import IN_SAMPLES, layout_attributes
from blocksparse._fused.tables import attention_inputs
from tools import emulator
from tools.harness.report import Tables

MULTIPROCESSORS = 132
PATTERNS = {
    "sinks with a window": patterns.causal() & (patterns.window(1024, 0) | patterns.sinks(4)),
    "BigBird": patterns.bigbird(),
    "causal": patterns.causal(),
}
# As (batch, tokens, heads, key heads).
SHAPES = [(1, 32768, 32, 8), (8, 8192, 8, 8)]
# How many thread blocks of the wgmma kernels share a multiprocessor, at head sizes 64 and 128.
_RESIDENT = {"forward": (4, 2), "query pass": (3, 2), "key pass": (2, 2)}


def task_steps(layout: Layout, batch: int, heads: int, kv_heads: int, key_pass: bool) -> list[int]:
    """Of each thread block, in the order of launch, by the kernels' own planning code."""
    keys = "bfloat16", (batch, layout.shape[2], kv_heads, 64), 0
    views = {"q": ("bfloat16", (batch, layout.shape[1], heads, 64), 0), "k": keys, "v": keys}
    tables = attention_inputs(layout)
    views |= {name: (x.dtype.name, x.shape, x.ctypes.data) for name, x in tables.items()}
    attributes = {**layout_attributes(layout), "softcap": 0.0, "dropout": 0.0}
    return list(emulator.controls().task_steps(IN_SAMPLES, views, attributes, key_pass))


def over_ideal(steps: Sequence[int], resident: int) -> float:
    """Each task starts on the first free place, and takes one step more than its own."""
    free_at = [0] * (MULTIPROCESSORS * resident)
    for count in steps:
        heapq.heapreplace(free_at, free_at[0] + count + 1)
    return max(free_at) / (sum(count + 1 for count in steps if count) / len(free_at))


def simulate(name: str, batch: int, tokens: int, heads: int, kv_heads: int) -> dict[str, float]:
    """Each pass's time over that of perfectly even work, at the worse of the two head sizes."""
    layout, ratios = PATTERNS[name].layout(tokens), {}
    for kernel, residents in _RESIDENT.items():
        steps = task_steps(layout, batch, heads, kv_heads, kernel == "key pass")
        ratios[kernel] = max(over_ideal(steps, resident) for resident in residents)
    return ratios


def measure() -> Tables:
    return {
        f"Simulated time over the ideal: batch {b}, {n:,} tokens, {h} heads, {kv} key heads": [
            {"pattern": name, **simulate(name, b, n, h, kv)} for name in PATTERNS
        ]
        for b, n, h, kv in SHAPES
    }
