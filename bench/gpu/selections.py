"""Times `top_blocks`, and attention under its selection, in bfloat16."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import blocksparse as bs
from bench.gpu.cases import DRY_RUN_LENGTH
from bench.gpu.clock import time_passes
from bench.gpu.reference import relative_error
from tools.harness.device import DEVICE, DRY_RUN
from tools.harness.isolation import checked
from tools.harness.report import Row
from tools.harness.workloads import HEAD_SIZE

_CHECKED_QUERIES = 256  # the last ones, of the last head


class Choosing(NamedTuple):
    name: str
    tokens: int
    block_size: int
    blocks: int  # for each row
    per_query: bool
    heads: int
    kv_heads: int


CASES = [
    Choosing("chosen-blocks", 8192, 16, 64, False, 16, 16),
    Choosing("chosen-by-group", 16384, 64, 16, True, 32, 2),
    Choosing("chosen-by-query", 16384, 64, 16, True, 8, 8),
]


def _tensors(case: Choosing) -> list[torch.Tensor]:
    """q, k, v and d_out. Only the checked queries have a gradient, so they decide all of dk."""
    length, fewer = (DRY_RUN_LENGTH, case.kv_heads) if DRY_RUN else (case.tokens, 1)
    generator = torch.Generator(DEVICE).manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=DEVICE)
    *inputs, d_out = (
        normal(1, length, heads // fewer, HEAD_SIZE)
        for heads in (case.heads, case.kv_heads, case.kv_heads, case.heads)
    )
    d_out[:, :-_CHECKED_QUERIES] = d_out[:, :, :-1] = 0
    return [*(x.requires_grad_() for x in inputs), d_out]


def check(chosen: bs.Selection, tensors: list[torch.Tensor], results: list[torch.Tensor]) -> float:
    """The largest relative error of `[out, dq, dk, dv]` against float64."""
    q, k, v, d_out = (x[0, :, -1].detach().double().requires_grad_() for x in tensors)
    keys = torch.arange(len(k), device=k.device)
    queries = keys[-_CHECKED_QUERIES:]
    ids = chosen.blocks[0, queries if chosen.per_query else queries // chosen.block_size, -1]
    visible = (ids[..., None] == keys // chosen.block_size).any(1) & (keys <= queries[:, None])
    scores = q[queries] @ k.T * HEAD_SIZE**-0.5
    out = scores.masked_fill(~visible, -math.inf).softmax(-1) @ v
    got = [results[0][0, queries, -1], *(x[0, :, -1] for x in results[1:])]
    want = [out.detach(), *torch.autograd.grad(out, (q, k, v), d_out[queries])]
    errors = list(map(relative_error, got, want))
    if not all(error <= 1.5e-2 for error in errors):
        raise AssertionError(f"out, dq, dk and dv differ from float64 by {errors}")
    return max(errors)


def measure(case: Choosing) -> Row:
    q, k, v, d_out = tensors = _tensors(case)
    rules = {"causal": True, "per_query": case.per_query, "per_key_head": True}
    (choosing,), (chosen,) = time_passes(
        partial(bs.top_blocks, q, k, case.block_size, case.blocks, **rules)
    )
    (forward, backward), (out, gradients) = time_passes(
        partial(bs.attention, q, k, v, chosen),
        partial(torch.autograd.grad, inputs=(q, k, v), grad_outputs=d_out),
    )
    timings = {"top_blocks": choosing, "forward": forward, "backward": backward}
    row = {f"{name}, ms": 1e3 * x.device for name, x in timings.items()}
    return {**row, **checked(partial(check, chosen, tensors, [out.detach(), *gradients]))}


def measure_flash(case: Choosing) -> Row:
    """Dense causal attention on the same tensors."""
    *inputs, d_out = (x.transpose(1, 2) for x in _tensors(case))
    attend = torch.nn.functional.scaled_dot_product_attention
    with sdpa_kernel(SDPBackend.MATH if DRY_RUN else SDPBackend.FLASH_ATTENTION):
        (forward, backward), _ = time_passes(
            partial(attend, *inputs, is_causal=True, enable_gqa=True),
            partial(torch.autograd.grad, inputs=inputs, grad_outputs=d_out),
        )
    return {"forward, ms": 1e3 * forward.device, "backward, ms": 1e3 * backward.device}
