"""What a call through PyTorch costs besides its kernels: small calls, and attention sinks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.peers.torch_steps import step_on
from blocksparse._measure.timing import median_seconds
from blocksparse.torch import scaled_dot_product_attention as stand_in
from tools.harness.report import Row, Tables

# Heads, queries, keys and head size. One query decodes, and more train.
SMALL_CALLS = [(8, 64, 64, 64), (1, 128, 128, 16), (8, 1, 256, 64), (8, 1, 1, 64)]
# Queries, keys and the window.
WITH_SINKS = [(1, 256, 256), (1, 4096, 128), (4096, 4096, 128), (1024, 1024, 1024)]
_ROUNDS = 15


def _tensors(heads: int, q_len: int, k_len: int, size: int) -> list[torch.Tensor]:
    """In PyTorch's own memory, which is aligned as that of their copies is."""
    q, k, v, d_out = map(torch.tensor, normal_inputs((1, k_len, heads, size)))
    return [q[:, :q_len], k, v, d_out[:, :q_len]]


def _swapped(run: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: [x.transpose(1, 2) for x in run()]


def _small_call(heads: int, q_len: int, k_len: int, size: int) -> Row:
    """Each function gets contiguous tensors in its own order of the axes."""
    train, tensors = q_len > 1, _tensors(heads, q_len, k_len, size)
    heads_first = [x.transpose(1, 2).contiguous() for x in tensors]
    layout, offset = bs.patterns.causal().layout(k_len), None if train else k_len - 1
    functions = {
        "a layout": lambda q, k, v: bs.attention(q, k, v, layout, q_offset=offset),
        "causal=True": lambda q, k, v: bs.attention(q, k, v, causal=True, q_offset=offset),
    }
    ours = {name: step_on(function, tensors, train) for name, function in functions.items()}
    functions = {
        "the stand-in": lambda q, k, v: stand_in(q, k, v, is_causal=train),
        "SDPA": lambda q, k, v: sdpa(q, k, v, is_causal=train),
    }
    like_sdpa = {name: step_on(x, heads_first, train) for name, x in functions.items()}
    check_agreement({name: _swapped(run) for name, run in like_sdpa.items()} | ours, 2e-5)
    seconds = median_seconds(ours | like_sdpa, _ROUNDS)
    peer = seconds.pop("SDPA")
    return {
        "step": "training" if train else "decoding",
        "heads": f"{heads} of {size}",
        "keys": k_len,
        "SDPA, µs": 1e6 * peer,
        **{f"{name}, × SDPA": peer / value for name, value in seconds.items()},
    }


def _cost_of_sinks(q_len: int, k_len: int, window: int, dtype: torch.dtype) -> float:
    q, k, v, _ = [x.to(dtype) for x in _tensors(8, q_len, k_len, 64)]
    layout = bs.patterns.window(window - 1, 0).layout(k_len)
    plain = partial(bs.attention, q, k, v, layout, q_offset=k_len - q_len)
    runs = {"plain": plain, "sinks": partial(plain, sink_logits=torch.zeros(8))}
    seconds = median_seconds(runs, _ROUNDS)
    return seconds["sinks"] / seconds["plain"]


def _sinks(q_len: int, k_len: int, window: int) -> Row:
    costs = {
        name: _cost_of_sinks(q_len, k_len, window, getattr(torch, name))
        for name in ("float32", "bfloat16")
    }
    return {"queries": q_len, "keys": k_len, "window": window, **costs}


def measure() -> Tables:
    return {
        "Small causal calls in float32": [_small_call(*x) for x in SMALL_CALLS],
        "Forward time with sink_logits, over that without": [_sinks(*x) for x in WITH_SINKS],
    }
