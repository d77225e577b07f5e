"""The calls of the fused op that are timed."""

import functools
from typing import NamedTuple

from bench import workloads
from bench.gpu.device import DRY_RUN
from blocksparse import Layout, patterns

BATCH, HEADS = (2, 1) if DRY_RUN else (8, workloads.HEADS)
DRY_RUN_LENGTH = 192
_CACHE_LENGTH = 8192
DECODING_GROUP = 4  # query heads to a key head


class Case(NamedTuple):
    name: str
    workload: str
    # The blocks, as (queries, keys), at which FlexAttention is tried. One below its default pays
    # only where it skips more, and its backward pass takes none below 32.
    flex_blocks: tuple[tuple[int, int], ...] = ((128, 128),)
    head_size: int = workloads.HEAD_SIZE
    dtype: str = "bfloat16"
    tf32: bool = False
    padding: bool = False
    segments: bool = False
    packed: bool = False  # the segments are given as cu_seqlens
    dropout: float = 0.0
    decoding: bool = False  # one query at the last position, and no backward pass
    paged: bool = False  # its cache lies in shuffled pages


_TO_64 = ((128, 128), (64, 64))
_TO_32 = ((32, 32), *_TO_64)
_SHARED_COLUMNS = ((128, 32), *_TO_32)  # in the fixed pattern, 128 queries see the same 32 keys

# The most telling come first, since FlexAttention may not compile for all in the time.
CASES = [
    Case("enwik8", "enwik8", _SHARED_COLUMNS),
    Case("causal", "causal"),
    Case("causal-d128", "causal", head_size=128),
    Case("decoding", "cache", ((1, _CACHE_LENGTH),), head_size=128, decoding=True),
    Case("window", "window", _TO_64),
    Case("padding", "causal", padding=True),
    Case("segments", "causal", _TO_64, segments=True),
    Case("packed", "causal", (), segments=True, packed=True),
    Case("paged", "cache", (), head_size=128, decoding=True, paged=True),
    Case("dropout", "causal", (), dropout=0.1),  # which FlexAttention does not have
    Case("bigbird", "bigbird", _TO_64),
    Case("tf32", "causal", dtype="float32", tf32=True),
    Case("fixed", "fixed", _SHARED_COLUMNS),
    Case("fixed-d128", "fixed", _SHARED_COLUMNS, head_size=128),
    Case("random16", "random16", _TO_32),
    Case("random8", "random8", _TO_32),
    Case("reordered", "strided", ()),
    Case("float32", "causal", dtype="float32"),
]

_standard = functools.cache(workloads.standard)


@functools.cache
def layout_of(workload: str) -> Layout:
    if workload == "enwik8":
        pattern = patterns.causal() & patterns.fixed(128, 32)
        return pattern.layout(DRY_RUN_LENGTH if DRY_RUN else 12288, block_size=32)
    if workload == "strided":
        pattern = patterns.causal() & (patterns.window(64, 0) | patterns.strided(64))
        return pattern.layout(4096, block_size=16, reorder=True)
    return patterns.causal().layout(_CACHE_LENGTH) if workload == "cache" else _standard()[workload]
