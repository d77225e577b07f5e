"""FlexAttention for a problem, as its own users would set it up for speed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from bench.gpu.problem import Problem
from tools.harness.device import DEVICE, DRY_RUN


def _tiles(queries: int, keys: int) -> dict[str, int]:
    """Its own tiles are too large for small blocks. Autotuning still picks stages and warps."""
    if keys >= 128:
        return {}
    backward = {"bwd_BLOCK_M2": queries} if queries > keys else {}
    return {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, **backward}


def _capped(cap: float) -> Callable[..., Any]:
    return lambda score, sample, head, i, j: cap * torch.tanh(score / cap)


def _uncompiled(*tensors: torch.Tensor, **options: Any) -> torch.Tensor:
    """On a CPU it has no backward pass, so a dry run writes out what its arguments mean."""
    q, k, v = (x.float().repeat_interleave(tensors[0].shape[1] // x.shape[1], 1) for x in tensors)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if "score_mod" in options:
        scores = options["score_mod"](scores, *[None] * 4)
    if "block_mask" in options:
        mask, j = options["block_mask"], torch.arange(k.shape[2])
        seen = mask.mask_mod(torch.arange(len(q))[:, None, None, None], 0, j[:, None], j)
        scores = scores.masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ v).to(tensors[0].dtype)


def tensors(problem: Problem) -> list[torch.Tensor]:
    return [x.transpose(1, 2).contiguous() for x in problem.tensors]


def attention(problem: Problem, block: tuple[int, int]) -> Callable[..., torch.Tensor]:
    case = problem.case
    options: dict[str, Any] = {"enable_gqa": case.group > 1, "kernel_options": _tiles(*block)}
    if case.softcap:
        options["score_mod"] = _capped(case.softcap)
    if not case.decoding:  # where the query sees the whole cache
        samples = case.batch if case.padding or case.segments else None
        grid = samples, None, case.tokens, case.tokens
        options["block_mask"] = create_block_mask(problem.rule, *grid, DEVICE, BLOCK_SIZE=block)
    if DRY_RUN:
        return partial(_uncompiled, **options)
    torch.compiler.reset()  # it would refuse to compile one function more than eight times
    mode = "max-autotune-no-cudagraphs"
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode)
    return partial(compiled, **options)
