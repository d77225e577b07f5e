"""Attention in PyTorch as functions that can be timed. Each gets its own axis order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from blocksparse import Layout, Selection, attention
from blocksparse._backends.torch.calls import from_numpy
from blocksparse._measure.steps.torch import steps_of
from blocksparse._measure.timing import median_seconds

Attend = Callable[[Any, Any, Any], Any]  # on [batch, heads, length, size]


def step_on(attend: Attend, tensors: Sequence[torch.Tensor], train: bool) -> Callable[[], Any]:
    steps = steps_of(attend, tensors)
    return steps.training if train else lambda: [steps.forward()]


def step(attend: Attend, arrays: Sequence[Any], train: bool) -> Callable[[], Any]:
    """As `tensorflow_steps.step`."""
    run = step_on(
        attend, [from_numpy(x, "cpu").transpose(1, 2).contiguous() for x in arrays], train
    )
    return lambda: [x.transpose(1, 2) for x in run()]


def ours(
    layout: Layout | Selection | None, arrays: Sequence[Any], train: bool, **options: Any
) -> Callable[[], Any]:
    attend = partial(attention, layout=layout, **options)
    return step_on(attend, [from_numpy(x, "cpu") for x in arrays], train)


def unmasked(q: Any, k: Any, v: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def causal(q: Any, k: Any, v: Any) -> Any:
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def dense(
    layout: Layout,
    dtype: str = "float32",
    sdpa: Callable[..., Any] = torch.nn.functional.scaled_dot_product_attention,
) -> Attend:
    mask = layout.to_mask()[0]
    if np.array_equal(mask, np.tri(len(mask), dtype=bool)):
        return partial(sdpa, is_causal=True)
    bias = torch.where(torch.from_numpy(mask), 0.0, -torch.inf).to(getattr(torch, dtype))
    return partial(sdpa, attn_mask=bias)


def block_lookup(layout: Layout, device: str) -> Callable[..., Any]:
    """FlexAttention's rule for a layout whose only element mask, if any, is the causal one."""
    live, size = torch.from_numpy(layout.to_blocks()[0]).to(device), layout.block_size
    is_causal = len(layout._structure.masks) > 0

    def visible(sample: Any, head: Any, i: Any, j: Any) -> Any:
        return live[i // size, j // size] & (j <= i) if is_causal else live[i // size, j // size]

    return visible


def compiled_flex() -> Callable[..., Any]:
    torch._dynamo.config.cache_size_limit = 1000  # past it, FlexAttention would run uncompiled
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def flex(rule: Callable[..., Any], lengths: Sequence[int], block_size: int) -> Attend:
    compiled = compiled_flex()
    mask = create_block_mask(rule, None, None, *lengths, "cpu", block_size)
    return lambda q, k, v: compiled(q, k, v, block_mask=mask)


def fastest_flex(
    rule: Callable[..., Any], lengths: Sequence[int], sizes: Sequence[int], arrays: Sequence[Any]
) -> tuple[int, Callable[[], Any]]:
    """The best of the block `sizes`, and the forward pass with it."""
    runs = {size: step(flex(rule, lengths, size), arrays, train=False) for size in sizes}
    seconds = median_seconds(runs, rounds=3)
    best = min(runs, key=seconds.__getitem__)
    return best, runs[best]


def best_flex(layout: Layout, arrays: Sequence[Any]) -> tuple[int, Callable[[], Any]]:
    """The fastest of the layout's own block size, twice that, and FlexAttention's default."""
    sizes = sorted({layout.block_size, 2 * layout.block_size, 128})
    return fastest_flex(block_lookup(layout, "cpu"), layout.shape[1:], sizes, arrays)
