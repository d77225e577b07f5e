"""Blocks chosen at run time: against dense attention and layouts, in decoding, and at length."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.harness.memory import peak_bytes
from bench.peers import torch_steps as steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS

Run = Callable[[], Any]
PASSES = {"forward": False, "training": True}


@cache
def _arrays(length: int) -> list[np.ndarray]:
    return normal_inputs((1, length, HEADS, HEAD_SIZE))


class Workload(NamedTuple):
    """Causal, on random data, so neighbouring rows share few of their blocks."""

    length: int
    block_size: int
    blocks: int
    per_query: bool = False

    @property
    def labels(self) -> Row:
        chosen = f"{self.blocks} for each {'query' if self.per_query else 'row'}"
        return {"tokens": self.length, "block": self.block_size, "blocks": chosen}

    def choose(self, q: Any, k: Any) -> bs.Selection:
        q, k, size = torch.as_tensor(q), torch.as_tensor(k), self.block_size
        return bs.top_blocks(q, k, size, self.blocks, causal=True, per_query=self.per_query)

    def attend(self, q: Any, k: Any, v: Any) -> Any:
        return bs.attention(q, k, v, self.choose(q, k))


BY_ROW = Workload(8192, 16, 64)
BY_QUERY = Workload(16384, 64, 16, per_query=True)
LARGE_BLOCKS = Workload(8192, 64, 16)


def _against_dense(workload: Workload, name: str) -> Row:
    arrays, train = _arrays(workload.length), PASSES[name]
    tensors = [torch.from_numpy(x) for x in arrays]
    runs: dict[str, Run] = {
        "ours": steps.step_on(workload.attend, tensors, train),
        "SDPA": steps.step(steps.causal, arrays, train),
        "choosing alone": partial(workload.choose, *tensors[:2]),
    }
    seconds = median_seconds(runs, rounds=3 if workload.per_query else 5, warm_up=False)
    speed_up = seconds["SDPA"] / seconds["ours"]
    return {**workload.labels, "pass": name, **milliseconds(seconds), "speed-up": speed_up}


def _layout_of(selection: bs.Selection) -> bs.Layout:
    ids, size = selection.blocks[0].numpy().swapaxes(0, 1), selection.block_size
    live = np.zeros((HEADS, ids.shape[1], ids.shape[1] + 1), bool)  # the last column takes the -1s
    np.put_along_axis(live, ids, True, axis=2)
    diagonal, full = np.tri(size, dtype=bool), np.ones((size, size), bool)
    return bs.Layout(live[..., :-1], size, lambda _, h, i, j, n: diagonal if i == j else full)


def _flex_of(selection: bs.Selection) -> steps.Attend:
    """Only the diagonal blocks are partial. They are the last of each row's ids."""
    ids = selection.blocks.transpose(1, 2)
    counts, rows = (ids >= 0).sum(3, dtype=torch.int32), ids.shape[2]
    full = torch.zeros((1, HEADS, rows, rows), dtype=torch.int32)
    full[..., : ids.shape[3]] = ids.clamp(min=0)
    diagonal = torch.zeros_like(full)
    diagonal[..., 0] = torch.arange(rows)
    lists = torch.ones_like(counts), diagonal, (counts - 1).contiguous(), full
    mask = BlockMask.from_kv_blocks(*lists, selection.block_size, lambda b, h, i, j: j <= i)
    return partial(steps.compiled_flex(), block_mask=mask)


def _against_layout(workload: Workload) -> list[Row]:
    arrays, rows = _arrays(workload.length), []
    selection = workload.choose(*arrays[:2])
    sparsities: dict[str, Any] = {"selection": selection, "layout": _layout_of(selection)}
    for name, train in PASSES.items():
        runs = {kind: steps.ours(x, arrays, train) for kind, x in sparsities.items()}
        if not train:
            runs["FlexAttention"] = steps.step(_flex_of(selection), arrays, train)
        check_agreement(runs, 1e-4)
        seconds = median_seconds(runs, rounds=5)
        added = 100 * (seconds["selection"] / seconds["layout"] - 1)
        rows.append({**workload.labels, "pass": name, **milliseconds(seconds), "added, %": added})
    return list(rows)


def _attending(workload: Workload, train: bool) -> Run:
    arrays = _arrays(workload.length)
    return steps.ours(workload.choose(*arrays[:2]), arrays, train)


def _growth(short: Workload, name: str) -> Row:
    both = {"short": short, "long": short._replace(length=10 * short.length)}
    makers = {size: partial(_attending, x, PASSES[name]) for size, x in both.items()}
    runs = {size: make() for size, make in makers.items()}
    seconds = median_seconds(runs, rounds=7, warm_up=False)
    ratios = {"time, times": seconds["long"] / seconds["short"]}
    if PASSES[name] and short == BY_ROW:
        ratios["memory, times"] = peak_bytes(makers["long"]) / peak_bytes(makers["short"])
    return {**short.labels, "pass": name, **milliseconds(seconds), **ratios}


class Decoding(NamedTuple):
    """The newest queries take a sixteenth of the blocks of a cache with 8 key heads."""

    dtype: str
    heads_first: bool
    block_size: int
    heads: int = 8
    head_size: int = 64
    per_key_head: bool = False
    queries: int = 1


CACHED_KEYS = 32768
GROUPED = partial(Decoding, heads=32, head_size=128)
DECODINGS = [
    *(
        make(dtype, heads_first)
        for dtype in ("float32", "bfloat16")
        for heads_first in (False, True)
        for make in (
            partial(Decoding, block_size=16),
            partial(GROUPED, block_size=64, per_key_head=True),
        )
    ),
    GROUPED("bfloat16", True, 16),
    GROUPED("bfloat16", True, 16, per_key_head=True, queries=8),
]


@cache
def _cache_elements() -> torch.Tensor:
    return torch.randn(2, 8 * CACHED_KEYS * 128, generator=torch.Generator().manual_seed(0))


def _decoding(case: Decoding) -> Row:
    size, dtype = case.head_size, getattr(torch, case.dtype)
    both = _cache_elements()[:, : 8 * CACHED_KEYS * size].to(dtype)
    if case.heads_first:
        k, v = both.view(2, 1, 8, CACHED_KEYS, size).transpose(2, 3)
    else:
        k, v = both.view(2, 1, CACHED_KEYS, 8, size)
    q = torch.from_numpy(normal_inputs((1, case.queries, case.heads, size))[0]).to(dtype)
    first, count = CACHED_KEYS - case.queries, CACHED_KEYS // case.block_size // 16
    options: dict[str, Any] = {"causal": True, "per_key_head": case.per_key_head, "q_offset": first}
    choose = partial(bs.top_blocks, q, k, case.block_size, count, **options)
    runs: dict[str, Run] = {
        "ours": lambda: bs.attention(q, k, v, choose(), q_offset=first),
        "ours, dense": partial(bs.attention, q, k, v, causal=True, q_offset=first),
        "choosing alone": choose,
    }
    seconds = median_seconds(runs)
    return {
        "type": case.dtype,
        "cache": "heads first" if case.heads_first else "tokens first",
        "queries": case.queries,
        "heads": f"{case.heads} of size {size}",
        "block": case.block_size,
        "ids for each": "key head" if case.per_key_head else "head",
        **milliseconds(seconds),
        "speed-up": seconds["ours, dense"] / seconds["ours"],
    }


def _choosing(workload: Workload, dtype: str) -> Row:
    arrays = normal_inputs((1, workload.length, 1, HEAD_SIZE))[:3]
    q, k, v = (torch.from_numpy(x).to(getattr(torch, dtype)) for x in arrays)
    runs: dict[str, Run] = {
        "choosing": partial(workload.choose, q, k),
        "attending": partial(bs.attention, q, k, v, workload.choose(q, k)),
    }
    seconds = median_seconds(runs, rounds=3, warm_up=False)
    ratio = {"choosing, times": seconds["choosing"] / seconds["attending"]}
    return {**workload.labels, "type": dtype, **milliseconds(seconds), **ratio}


def measure() -> Tables:
    by_row = BY_ROW, LARGE_BLOCKS
    return {
        "Against dense causal attention, choosing included": [
            _against_dense(workload, name) for workload in (BY_ROW, BY_QUERY) for name in PASSES
        ],
        "Against a layout of the same blocks": [row for x in by_row for row in _against_layout(x)],
        "Attending at 10 times the length": [_growth(x, name) for x in by_row for name in PASSES],
        "Decoding with a sixteenth of 32,768 keys, choosing included": [
            _decoding(case) for case in DECODINGS
        ],
        "Choosing against attending, for one head": [
            _choosing(Workload(131072, 16, blocks, per_query=True), dtype)
            for dtype in ("float32", "bfloat16")
            for blocks in (64, 16)
        ],
    }
