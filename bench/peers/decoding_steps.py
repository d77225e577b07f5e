"""One step of decoding, ours and a dense peer's, as functions that can be timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import blocksparse as bs

Run = Callable[[], Any]
PAGE_SIZE = 64


class Step(NamedTuple):
    keys: int
    heads: int
    kv_heads: int
    size: int
    dtype: str = "float32"
    heads_first: bool = True  # the cache's order in memory
    queries: int = 1
    window: int | None = None  # the keys that a query sees, its own included
    paged: bool = False

    def tensors(self) -> list[torch.Tensor]:
        """q, k and v, each [1, length, heads, size]."""
        torch.manual_seed(0)
        dtype = getattr(torch, self.dtype)
        q = torch.randn(1, self.queries, self.heads, self.size).to(dtype)
        cache = torch.randn(2, 1, self.keys, self.kv_heads, self.size).to(dtype)
        if self.heads_first:
            cache = cache.transpose(2, 3).contiguous().transpose(2, 3)
        return [q, *cache]

    @property
    def first_seen(self) -> int:
        return self.keys - self.queries + 1 - self.window if self.window else 0


def ours(step: Step, q: Any, k: Any, v: Any) -> Run:
    pattern = bs.patterns.window(step.window - 1, 0) if step.window else bs.patterns.causal()
    options: dict[str, Any] = {"q_offset": step.keys - step.queries}
    if step.paged:
        order = torch.randperm(step.keys // PAGE_SIZE)
        k, v = (x[0].unflatten(0, (-1, PAGE_SIZE))[order] for x in (k, v))
        options |= {"page_table": order.argsort()[None], "k_lengths": torch.tensor([step.keys])}
    return partial(bs.attention, q, k, v, pattern.layout(step.keys), **options)


def dense(attend: Callable[..., Any], step: Step, q: Any, k: Any, v: Any, fold: bool) -> Run:
    """With `fold`, the heads that share keys become one head's queries, and it reads them once.

    It gets only the keys that are seen, and never in pages. Its views are made beforehand.
    """
    q, k, v = (x.transpose(1, 2) for x in (q, k[:, step.first_seen :], v[:, step.first_seen :]))
    mask = None
    if step.queries > 1:
        behind = torch.arange(-step.queries, 0)[:, None] - torch.arange(-k.shape[2], 0)
        visible = (behind >= 0) & (behind < (step.window or step.keys))
        mask = torch.where(visible, 0.0, -torch.inf).to(q.dtype)
    if fold:
        q = q.reshape(1, step.kv_heads, -1, step.size)
        mask = mask if mask is None else mask.repeat(step.heads // step.kv_heads, 1)
    return partial(attend, q, k, v, mask)


def as_ours(step: Step, run_dense: Run) -> list[torch.Tensor]:
    return [run_dense().reshape(1, step.heads, step.queries, step.size).transpose(1, 2)]


def readings(step: Step, k: Any, v: Any) -> dict[str, Run]:
    """Ways to do next to nothing with each byte of the keys and values that are seen."""
    k, v = (x[:, step.first_seen :] for x in (k, v))
    k, v = (x.transpose(1, 2) if step.heads_first else x for x in (k, v))
    k, v = (x.flatten().view(torch.float32) for x in (k, v))
    return {"sum": lambda: (k.sum(), v.sum()), "dot": partial(torch.dot, k, v)}
