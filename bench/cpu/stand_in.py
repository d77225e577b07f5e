"""The stand-in for SDPA against SDPA itself, where no block can be skipped."""

from functools import partial

import torch

from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers.torch_steps import step_on
from blocksparse._measure.timing import median_seconds
from blocksparse.torch import scaled_dot_product_attention
from tools.harness.report import Row, Tables

# Batch, heads, tokens and head size.
SHAPES = [(1, 1, 128, 16), (1, 1, 128, 64), (1, 8, 128, 64), (8, 12, 128, 64)]
SHAPES += [(2, 8, 512, 32), (1, 8, 512, 128), (1, 4, 2048, 64)]
_AGREEMENT = {torch.float32: 2e-5, torch.bfloat16: 1.5e-2}
_RIVALS = {
    "ours": scaled_dot_product_attention,
    "SDPA": torch.nn.functional.scaled_dot_product_attention,
}


def speedup(shape: tuple[int, ...], dtype: torch.dtype, has_mask: bool, train: bool) -> float:
    batch, _, length, _ = shape
    tensors = [torch.from_numpy(x).to(dtype) for x in normal_inputs(shape)]
    noise = torch.rand(batch, 1, length, length, generator=torch.Generator().manual_seed(0))
    mask = noise < 0.5 if has_mask else None
    runs = {
        name: step_on(partial(x, attn_mask=mask), tensors, train) for name, x in _RIVALS.items()
    }
    check_agreement(runs, _AGREEMENT[dtype])
    seconds = median_seconds(runs)
    return seconds["SDPA"] / seconds["ours"]


def _row(shape: tuple[int, ...], dtype: torch.dtype) -> Row:
    ratios = {
        f"{step}, {mask}": speedup(shape, dtype, mask == "noise", step == "training")
        for step in ("forward", "training")
        for mask in ("no mask", "noise")
    }
    return {
        "shape": " × ".join(map(str, shape)),
        "type": str(dtype).removeprefix("torch."),
        **ratios,
    }


def measure() -> Tables:
    return {
        "The stand-in, × SDPA": [_row(shape, dtype) for dtype in _AGREEMENT for shape in SHAPES]
    }
