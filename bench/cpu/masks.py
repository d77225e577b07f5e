"""Masks that come as tensors, against a layout that was built for each ahead of time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import scaled_dot_product_attention

import blocksparse as bs
from bench.harness.agreement import check_agreement, normal_inputs
from bench.harness.memory import peak_bytes
from bench.peers import torch_steps, zentorch_steps
from blocksparse._measure.timing import median_seconds
from tools.harness.report import Row, Tables, milliseconds
from tools.harness.workloads import HEAD_SIZE, HEADS

LENGTH, LONG_LENGTH, CACHE, BLOCK_SIZE = 4096, 16384, 16384, 64
_I, _J = np.ogrid[:LENGTH, :LENGTH]
Run = Callable[[], Any]


def _documents() -> np.ndarray:
    ends = np.random.default_rng(0).integers(128, 1025, LENGTH // 128).cumsum()
    document = np.searchsorted(ends, np.arange(LENGTH), side="right")
    return ((document[:, None] == document) & np.tri(LENGTH, dtype=bool))[None, None]


def _padding() -> np.ndarray:
    return np.array([2900, 1300])[:, None, None, None] > _J


# Each is [batch, 1, LENGTH or 1, LENGTH].
MASKS: dict[str, Callable[[], np.ndarray]] = {
    "packed documents": _documents,
    "window with a prefix": lambda: ((_J <= _I) & ((_I - _J < 512) | (_J < 100)))[None, None],
    "padding of two samples": _padding,
    "the same, and causal": lambda: _padding() & (_J <= _I),
}


def _with_layouts(mask: np.ndarray, arrays: list[np.ndarray], train: bool) -> Run:
    """A layout is the same for all samples, so each sample is a call, which returns its own."""
    runs = [
        torch_steps.ours(
            bs.Layout.from_mask(own, BLOCK_SIZE), [x[n : n + 1] for x in arrays], train
        )
        for n, own in enumerate(np.broadcast_to(mask, (len(mask), 1, LENGTH, LENGTH)))
    ]
    return lambda: [run() for run in runs]


def _flex(mask: torch.Tensor) -> torch_steps.Attend:
    """With the block mask made at each call, and compiled too."""
    attend, create = torch_steps.compiled_flex(), torch.compile(create_block_mask)

    def visible(sample: Any, head: Any, i: Any, j: Any) -> Any:
        return mask[sample, 0, i, j]

    return lambda q, k, v: attend(
        q, k, v, block_mask=create(visible, len(mask), None, LENGTH, LENGTH, "cpu")
    )


def compare(name: str, train: bool, with_peers: bool = True) -> Row:
    visible = MASKS[name]()
    mask, arrays = (
        torch.from_numpy(visible),
        normal_inputs((len(visible), LENGTH, HEADS, HEAD_SIZE)),
    )
    additive = torch.where(mask, 0.0, torch.finfo().min)
    runs = {
        "mask": torch_steps.ours(None, arrays, train, mask=mask),
        "additive": torch_steps.ours(None, arrays, train, bias=additive),
    }
    if with_peers:
        runs["SDPA"] = torch_steps.step(
            partial(scaled_dot_product_attention, attn_mask=mask), arrays, train
        )
    if with_peers and not train:
        zentorch = partial(zentorch_steps.attention, attn_mask=additive)
        runs["zentorch"] = torch_steps.step(zentorch, arrays, train)
        runs["Flex"] = torch_steps.step(_flex(mask.expand(-1, -1, LENGTH, -1)), arrays, train)
    layouts = _with_layouts(visible, arrays, train)
    check_agreement(
        runs | {"layout": lambda: [*map(torch.cat, zip(*layouts(), strict=True))]}, 2e-5
    )
    seconds = median_seconds({"layout": layouts, **runs}, rounds=5)
    return {
        "mask": name,
        "speed against the layout": seconds["layout"] / seconds["mask"],
        **milliseconds(seconds),
    }


def decoding() -> Iterator[Row]:
    layout = bs.patterns.causal().layout(CACHE, block_size=BLOCK_SIZE)
    _, k, v, _ = map(torch.from_numpy, normal_inputs((1, CACHE, 2, HEAD_SIZE)))
    for queries in (1, 4):
        q, first = torch.randn(1, queries, HEADS, HEAD_SIZE), CACHE - queries
        mask = torch.ones(1, 1, queries, CACHE, dtype=torch.bool).tril(first)
        options: dict[str, dict[str, Any]] = {
            "layout": {"layout": layout, "q_offset": first},
            "causal": {"causal": True, "q_offset": first},
            "mask": {"mask": mask},
        }
        runs = {name: partial(bs.attention, q, k, v, **x) for name, x in options.items()}
        check_agreement(runs, 2e-5)
        yield {"queries": queries, **milliseconds(median_seconds(runs, rounds=31))}


def _noisy_step(with_mask: bool) -> Run:
    """No block of noise is full or empty, so it is the worst case."""
    mask = torch.empty(1, 1, LONG_LENGTH, LONG_LENGTH, dtype=torch.bool).bernoulli_()
    options = {"mask": mask} if with_mask else {}
    return torch_steps.ours(None, normal_inputs((1, LONG_LENGTH, 1, HEAD_SIZE)), True, **options)


def memory() -> Row:
    extra = peak_bytes(partial(_noisy_step, True)) - peak_bytes(partial(_noisy_step, False))
    return {"tokens": LONG_LENGTH, "extra memory / the mask's": extra / LONG_LENGTH**2}


def measure() -> Tables:
    return {
        **{
            f"Masks at {LENGTH:,} tokens, {'training' if train else 'forward'}": [
                compare(name, train) for name in MASKS
            ]
            for train in (False, True)
        },
        f"Decoding against {CACHE:,} keys": list(decoding()),
        "A training step under a mask of noise": [memory()],
    }
