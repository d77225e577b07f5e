"""Our fused op and its peers, each with the inputs in the order that suits it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu import flex, rules
from bench.gpu.layouts import layout_of
from bench.gpu.problem import Problem
from bench.peers.torch_steps import Attend
from blocksparse.torch import attention
from tools.harness.device import DEVICE, DRY_RUN


class Contender(NamedTuple):
    attend: Attend
    tensors: list[torch.Tensor]  # q, k, v and d_out
    heads_first: bool = False
    dense_rule: rules.Rule | None = None  # what it follows, if it takes no mask and no softcap


def _packed(problem: Problem) -> Contender:
    assert problem.segment_ids is not None
    samples = torch.arange(len(problem.q), device=DEVICE)[:, None]
    documents = (samples * problem.case.tokens + problem.segment_ids).flatten()
    lengths = documents.unique_consecutive(return_counts=True)[1]
    bounds, layout = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), layout_of(problem.case)

    def attend(*tensors: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.flatten(0, 1)[None] for x in tensors)
        return attention(q, k, v, layout, cu_seqlens=bounds).view_as(tensors[0])

    return Contender(attend, problem.tensors)


def _paged(problem: Problem, attend: Attend) -> Contender:
    page_size = layout_of(problem.case).block_size
    pools = [x.view(-1, page_size, *x.shape[2:]) for x in (problem.k, problem.v)]
    order = torch.randperm(len(pools[0]), device=DEVICE)
    options = {
        "page_table": order.argsort().view(len(problem.q), -1),
        "k_lengths": torch.full([len(problem.q)], problem.case.tokens, device=DEVICE),
    }
    tensors = [problem.q, *(x[order] for x in pools), problem.d_out]
    return Contender(partial(attend, **options), tensors)


@contextmanager
def ours(problem: Problem) -> Iterator[Contender]:
    # Tensors, since a copy from the host would wait for the GPU, and could not be captured.
    options: dict[str, Any] = {"key_mask": problem.key_mask, "segment_ids": problem.segment_ids}
    if problem.case.dropout:
        options |= {"dropout": problem.case.dropout, "seed": torch.tensor([1, 2], device=DEVICE)}
    if problem.case.decoding:
        options["q_offset"] = torch.tensor([problem.case.tokens - 1], device=DEVICE)
    attend = partial(
        attention, layout=layout_of(problem.case), softcap=problem.case.softcap, **options
    )
    if problem.case.packed:
        yield _packed(problem)
    else:
        yield _paged(problem, attend) if problem.case.paged else Contender(attend, problem.tensors)


@contextmanager
def _sdpa(backend: SDPBackend, problem: Problem) -> Iterator[Contender]:
    is_causal = problem.is_causal()
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        dropout_p=problem.case.dropout,
        is_causal=is_causal and not problem.case.decoding,
        enable_gqa=problem.case.group > 1,
    )
    # Views: flash attention's backward pass would copy tensors that lie heads first in memory.
    views = [x.transpose(1, 2) for x in problem.tensors]
    with sdpa_kernel(SDPBackend.MATH if DRY_RUN else backend):
        rule = rules.causal if is_causal else rules.everything
        yield Contender(attend, views, heads_first=True, dense_rule=rule)


def flash(problem: Problem) -> AbstractContextManager[Contender]:
    return _sdpa(SDPBackend.FLASH_ATTENTION, problem)


def cudnn(problem: Problem) -> AbstractContextManager[Contender]:
    return _sdpa(SDPBackend.CUDNN_ATTENTION, problem)


@contextmanager
def flex_at(block: tuple[int, int], problem: Problem) -> Iterator[Contender]:
    yield Contender(flex.attention(problem, block), flex.tensors(problem), heads_first=True)
