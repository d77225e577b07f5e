"""The CUDA kernels beside PyTorch's, in bfloat16. `make gpu-check` runs this."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from bench.report import Row, Tables
from bench.workloads import HEAD_SIZE, HEADS, standard
from blocksparse import Layout
from blocksparse._kernel_costs import chain_calls
from blocksparse._timing import median_seconds
from blocksparse._torch import calls

# A dry run takes the same steps on a small layout, with the emulator behind the CPU device.
DRY_RUN = bool(os.environ.get("BENCH_DRY_RUN"))
DEVICE, BATCH, ROUNDS = ("cpu", 1, 1) if DRY_RUN else ("cuda", 8, 7)
_timed = partial(median_seconds, rounds=ROUNDS, wait=getattr(torch, DEVICE).synchronize)


def _kernel_rates(layout: Layout) -> Row:
    """PyTorch does as much dense work as nn and the softmax, on rows of the mean length."""
    kernels = chain_calls(layout, 1, HEADS, HEAD_SIZE, "bfloat16")
    runs: dict[str, Callable[[], object]] = {}
    for name, call in kernels.items():
        inputs = {key: calls.from_numpy(x, DEVICE) for key, x in call.inputs.items()}
        for key in inputs.keys() & {"a", "b", "x", "y", "dy"}:
            inputs[key] = torch.cat([inputs[key]] * BATCH)
        runs[name] = partial(calls.run, call.op, inputs, call.attributes)
    rows = BATCH * HEADS * layout._grid.q_blocks
    packed = inputs["y"].flatten()
    length = packed.numel() // (rows * layout.block_size) // 8 * 8
    packed = packed[: rows * layout.block_size * length].view(BATCH * HEADS, -1, length)
    values = torch.randn(BATCH * HEADS, length, HEAD_SIZE, dtype=packed.dtype, device=DEVICE)
    runs["torch.bmm"] = partial(torch.bmm, packed, values)
    runs["torch.softmax"] = partial(torch.softmax, packed, 2)
    kernels |= {"torch.bmm": kernels["nn"], "torch.softmax": kernels["softmax"]}
    seconds = _timed(runs)
    return {
        f"{name}, {call.unit}": BATCH * call.rate(seconds[name]) for name, call in kernels.items()
    }


def measure() -> Tables:
    layouts = {"small": Layout.from_mask(np.tri(128), 32)} if DRY_RUN else standard()
    chip = "the emulator" if DRY_RUN else torch.cuda.get_device_name()
    return {
        f"The chain's kernels at batch {BATCH} on {chip}": [
            {"workload": name, **_kernel_rates(layout)} for name, layout in layouts.items()
        ]
    }
