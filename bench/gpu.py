"""The CUDA kernels beside PyTorch's, in bfloat16. `make gpu-check` runs this."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import torch_steps
from bench.agreement import check_agreement, normal_inputs
from bench.report import Row, Tables, milliseconds
from bench.workloads import HEAD_SIZE, HEADS, standard, training_gflop
from blocksparse import Layout, patterns
from blocksparse._kernel_costs import chain_calls
from blocksparse._timing import median_seconds
from blocksparse._torch import calls
from blocksparse.torch import attention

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
    packed = calls.from_numpy(kernels["softmax"].inputs["x"], DEVICE).flatten().repeat(BATCH)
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


def _fused(layout: Layout, batch: int) -> Row:
    """Forward and backward. Flash attention is dense and causal, whatever the layout."""
    arrays = normal_inputs((batch, layout.shape[1], HEADS, HEAD_SIZE), "bfloat16")
    q, k, v, upstream = (calls.from_numpy(x, DEVICE) for x in arrays)
    inputs = [x.requires_grad_() for x in (q, k, v)]

    def ours() -> list[torch.Tensor]:
        out = attention(q, k, v, layout)
        return [out.detach(), *torch.autograd.grad(out, inputs, upstream)]

    def flash(*inputs: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return torch_steps.causal(*inputs)

    # On a CPU, FlexAttention has no backward pass.
    peer = torch_steps.dense(layout) if DRY_RUN else torch_steps.flex(layout, 128, DEVICE)
    runs = {"ours": ours, "Flex": torch_steps.step(peer, arrays, True, DEVICE)}
    check_agreement(runs, 2e-2)
    seconds = _timed(runs | {"causal flash": torch_steps.step(flash, arrays, True, DEVICE)})
    return {
        **milliseconds(seconds),
        "TFLOP/s": 1e-3 * batch * training_gflop(layout) / seconds["ours"],
        **{f"× {name}": seconds[name] / seconds["ours"] for name in ("Flex", "causal flash")},
    }


def measure() -> Tables:
    layouts = {"small": Layout.from_mask(np.tri(128), 32)} if DRY_RUN else standard()
    enwik8 = (patterns.causal() & patterns.fixed(128, 32)).layout(
        256 if DRY_RUN else 12288, block_size=32
    )
    chip = "the emulator" if DRY_RUN else torch.cuda.get_device_name()
    return {
        f"The chain's kernels at batch {BATCH} on {chip}": [
            {"workload": name, **_kernel_rates(layout)} for name, layout in layouts.items()
        ],
        f"Fused forward and backward at batch {BATCH} on {chip}": [
            {"workload": name, **_fused(layout, BATCH)}
            for name, layout in (layouts | {"enwik8": enwik8}).items()
        ],
    }
