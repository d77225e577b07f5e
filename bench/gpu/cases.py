"""The calls of the fused op that are timed."""

from typing import NamedTuple

from tools.harness.device import DRY_RUN

DRY_RUN_LENGTH = 192


class Case(NamedTuple):
    name: str
    workload: str
    tokens: int
    # The blocks, as (queries, keys), at which FlexAttention is tried. One below its default pays
    # only where it skips more, and its backward pass takes none below 32.
    flex_blocks: tuple[tuple[int, int], ...] = ((128, 128),)
    batch: int = 8
    kv_heads: int = 8
    group: int = 1  # query heads to a key head
    head_size: int = 64
    dtype: str = "bfloat16"
    tf32: bool = False
    softcap: float | None = None
    padding: bool = False
    segments: bool = False
    packed: bool = False  # the segments are given as cu_seqlens
    dropout: float = 0.0
    decoding: bool = False  # one query at the last position, and no backward pass
    paged: bool = False  # its cache lies in shuffled pages

    def small(self) -> "Case":
        return self._replace(tokens=DRY_RUN_LENGTH, batch=min(self.batch, 2), kv_heads=1)


def _sized(*cases: Case) -> list[Case]:
    return [case.small() if DRY_RUN else case for case in cases]


_TO_64 = ((128, 128), (64, 64))
_TO_32 = ((32, 32), *_TO_64)
_SHARED_COLUMNS = ((128, 32), *_TO_32)  # in the fixed pattern, 128 queries see the same 32 keys
_DECODING = Case("decoding", "cache", 8192, group=4, head_size=128, decoding=True)

# The cases of the aims.
AIMED = _sized(
    Case("causal-8k", "causal", 8192),
    Case("causal-8k-d128", "causal", 8192, head_size=128),
    Case("enwik8", "fixed", 12288, _SHARED_COLUMNS),
)
# What today's models ask for.
COMMON = _sized(
    Case("sinks", "sinks", 32768, _TO_64, batch=1, group=4, head_size=128),
    Case("grouped", "causal", 8192, batch=2, group=4, head_size=128),
    Case("softcap", "causal", 8192, softcap=3.0),  # so low that the check would see it ignored
    Case("causal-d96", "causal", 4096, head_size=96),
    Case("causal-d256", "causal", 4096, head_size=256),
    _DECODING,
    _DECODING._replace(name="decoding-b1", tokens=32768, batch=1),  # more than the L2 cache holds
)
OTHERS = _sized(
    Case("causal", "causal", 2048),
    Case("causal-d128", "causal", 2048, head_size=128),
    Case("window", "window", 8192, _TO_64),
    Case("bigbird", "bigbird", 4096, _TO_64),
    Case("fixed", "fixed", 4096, _SHARED_COLUMNS),
    Case("padding", "causal", 2048, padding=True),
    Case("segments", "causal", 2048, _TO_64, segments=True),
    Case("packed", "causal", 2048, (), segments=True, packed=True),
    _DECODING._replace(name="paged", flex_blocks=(), paged=True),
    Case("dropout", "causal", 2048, (), dropout=0.1),  # which FlexAttention does not have
    Case("tf32", "causal", 2048, dtype="float32", tf32=True),
    Case("fixed-d128", "fixed", 4096, _SHARED_COLUMNS, head_size=128),
    Case("random16", "random16", 4096, _TO_32),
    Case("random8", "random8", 4096, _TO_32),
    Case("reordered", "strided", 4096, ()),
    Case("float32", "causal", 2048, dtype="float32"),
)
CASES = [*AIMED, *COMMON, *OTHERS]
