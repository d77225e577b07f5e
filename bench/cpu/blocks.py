"""What small blocks cost, and how near the peak large ones come."""

import ml_dtypes
import numpy as np

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.harness.peak import fma_peak
from bench.peers import torch_steps
from blocksparse import _kernels
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables
from tools.harness.workloads import HEAD_SIZE, HEADS, forward_gflop, standard, training_gflop

PATTERN = bs.patterns.block_diagonal(512)


def _by_block_size(length: int) -> list[Row]:
    arrays = normal_inputs((1, length, HEADS, HEAD_SIZE))
    layouts = {size: PATTERN.layout(length, block_size=size) for size in (8, 16, 32, 64)}
    rows: dict[int, dict[str, float]] = {size: {"block": size} for size in layouts}
    for step, train in (("forward", False), ("training", True)):
        runs = {size: torch_steps.ours(x, arrays, train) for size, x in layouts.items()}
        check_agreement({f"block {size}": run for size, run in runs.items()}, 2e-5)
        seconds = median_seconds(runs, rounds=15)
        for size, row in rows.items():
            row[f"{step}, ms"] = 1e3 * seconds[size]
            row[f"{step}, × block 64's rate"] = seconds[64] / seconds[size]
    return list(rows.values())


def _random_blocks(dtype: type) -> list[Row]:
    """Their rows share no keys, so each tile is only one block high."""
    layouts = {name: standard()[name] for name in ("causal", "random16", "random8")}
    runs = {
        name: torch_steps.ours(x, normal_inputs((1, x.shape[1], HEADS, HEAD_SIZE), dtype), True)
        for name, x in layouts.items()
    }
    rates = {name: training_gflop(layouts[name]) / s for name, s in median_seconds(runs).items()}
    return [
        {
            "workload": name,
            "block": layouts[name].block_size,
            "type": np.dtype(dtype).name,
            "GFLOP/s": rate,
            "× block 64's rate": rate / rates["causal"],
        }
        for name, rate in rates.items()
    ]


def _share_of_peak(name: str, layout: bs.Layout) -> Row:
    run = torch_steps.ours(layout, normal_inputs((1, layout.shape[1], HEADS, HEAD_SIZE)), False)
    rate = forward_gflop(layout) / median_seconds({name: run}, rounds=15)[name]
    peak = fma_peak(_kernels.default_instruction_set())
    return {"workload": name, "GFLOP/s": rate, "FMA peak": peak, "% of peak": 100 * rate / peak}


def measure() -> Tables:
    return {
        f"Block sizes under {PATTERN}, at 4,096 tokens": _by_block_size(4096),
        "Training with small random blocks": [
            row for dtype in (np.float32, ml_dtypes.bfloat16) for row in _random_blocks(dtype)
        ],
        "Forward at block 64 through PyTorch": [
            _share_of_peak(name, x) for name, x in standard().items() if x.block_size == 64
        ],
    }
