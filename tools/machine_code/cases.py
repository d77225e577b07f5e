"""The cases and their budgets. Unless one says otherwise, it has bfloat16 and head size 64."""

from functools import partial

import numpy as np
import torch

from blocksparse import Layout, patterns
from tools.machine_code.targets import Budgets, Case
from tools.machine_code.workloads import (
    cached,
    chain,
    fused,
    masked,
    selected,
    top_blocks,
    variants,
)

_LENGTH = 512
_FULL = patterns.full().layout(_LENGTH)
_WINDOW = patterns.window(255, 0).layout(_LENGTH)
_FIXED = (patterns.causal() & patterns.fixed(128, 32)).layout(1024, block_size=32)
_ALL_KEYS = torch.ones(1, _LENGTH, dtype=torch.bool)
_ONE_SEGMENT = torch.zeros(1, _LENGTH, dtype=torch.int32)


def _random(block_size: int) -> Layout:
    count = _LENGTH // block_size
    is_live = np.random.default_rng(0).random((count, count)) < 0.2
    return Layout(is_live | np.eye(count, dtype=bool), block_size)


def _most(forward: float, backward: float) -> Budgets:
    return {"forward": forward, "backward": backward}


CASES = {
    "full": Case(partial(fused, _FULL), _most(8, 8.5), on_hopper=_most(6, 6.5)),
    "full-d128": Case(partial(fused, _FULL, 128), _most(6.5, 8)),
    "window": Case(partial(fused, _WINDOW), _most(10.5, 11.5), on_hopper={}),
    "fixed": Case(partial(fused, _FIXED), _most(12, 13), on_hopper={}),
    "random16": Case(partial(fused, _random(16)), _most(30, 30)),
    "random8": Case(partial(fused, _random(8)), _most(60, 60)),
    "padding": Case(partial(fused, _FULL, key_mask=_ALL_KEYS), _most(9.5, 9.5)),
    "segments": Case(partial(fused, _FULL, segment_ids=_ONE_SEGMENT), _most(10.5, 10.5)),
    "dropout": Case(partial(fused, _FULL, dropout=0.1, seed=0), _most(18, 16)),
    # The cap is low, so that a kernel that left it out would be wrong.
    "softcap": Case(partial(fused, _FULL, softcap=5.0), relative_to=(1.5, "full")),
    "float16": Case(partial(fused, _FULL, dtype=torch.float16), _most(8, 8.5)),
    "tf32": Case(partial(fused, _FULL, dtype=torch.float32), _most(32, 35)),
    "chain": Case(
        partial(chain, Layout(_FIXED.to_blocks(), 32)),
        {"NT": 19, "Softmax": 38, "NN": 19, "TN": 19},
    ),
    "variants": Case(partial(variants, patterns.causal().layout(200))),
    "selection": Case(partial(selected, 64, 4, per_query=False)),
    "selection16": Case(partial(selected, 16, 8, per_query=False)),
    "per-query": Case(partial(selected, 32, 4, per_query=True)),
    "no-layout": Case(partial(masked, None, False, None), relative_to=(1.15, "full")),
    "causal": Case(partial(masked, None, True, None), on_hopper={}),
    "mask": Case(partial(masked, None, True, "mask"), on_hopper={}),
    "mask-and-layout": Case(partial(masked, _WINDOW, False, "mask"), on_hopper={}),
    "hiding-bias": Case(partial(masked, None, False, "bias")),
    "top-blocks": Case(partial(top_blocks, per_query=False)),
    "top-blocks-per-query": Case(partial(top_blocks, per_query=True)),
    "decoding": Case(partial(cached, 1)),
    "causal-decoding": Case(partial(cached, 1, has_layout=False)),
    "prefill": Case(partial(cached, 100)),
    "paged-decoding": Case(partial(cached, 1, page_size=64)),
    "paged-prefill": Case(partial(cached, 100, page_size=64)),
}
