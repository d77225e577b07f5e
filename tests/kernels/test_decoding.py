"""The CPU's path for a few queries a sequence: its parts, its bands of heads and its key lists."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from blocksparse import patterns as P
from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, AttentionCase, fused
from tools.cases.inputs import TYPES, normal
from tools.cases.placements import Packed, Paged, Shifted

both_option_sets = pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])


@pytest.mark.sanitized
@both_option_sets
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("d", "dv"), [(32, 224), (48, 16), (5, 41)])
def test_every_tile_of_queries_and_columns(cpu, d, dv, dtype, options):
    """Seven queries share a key head: tiles of 4, 2 and 1."""
    AttentionCase(16, 1, 150, d, dv, dtype, kv_heads=2, group=7, **options).check(cpu)


@pytest.mark.sanitized
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "placement",
    [
        Shifted((-3, 1500), (-203, 75)),
        Packed((1, 0, 8, 3), (1300, 90, 40, 0), padding=(2, 5)),
        Paged((1700, 0, 90), page_blocks=3, missing=0.2),
    ],
    ids=["shifted", "packed", "paged"],
)
def test_parts_of_rows_that_straddle_blocks(cpu, placement, shared):
    options = EVERY_OPTION | {"kv_heads": 2, "shared": shared, "placement": placement}
    AttentionCase(8, 8, 1600, 16, 16, density=0.9, **options).check(cpu)


@pytest.mark.sanitized
@pytest.mark.parametrize(("kv_heads", "k_len", "d"), [(1, 10_000, 8), (5, 1100, 16), (7, 70, 256)])
def test_no_bit_depends_on_threads_or_strides(cpu, kv_heads, k_len, d):
    case = AttentionCase(64, 2, k_len, d, d, kv_heads=kv_heads, pattern=P.full())
    want = case.check(partial(cpu, threads=1))[:2]
    for threads, memory in [(7, None), (3, "heads first")]:
        got = replace(case, memory=memory).check(partial(cpu, threads=threads))[:2]
        oracle.assert_same_bits(got, want)


def test_parts_that_are_hidden_far_below_the_top_or_nan(cpu):
    step = partial(fused, cpu, P.full().layout(1, 2048))
    q, k, v = normal(0, (3, 1, 1, 16), *[(3, 2048, 1, 16)] * 2)
    q[..., 0], k[0, 1024:1536, 0, 0] = 1, -1e4
    key_mask = np.ones((3, 2048), bool)
    key_mask[0, :600] = key_mask[1] = False
    want = oracle.attention(q, k, v, q, key_mask[:, None, None], 0.25)[0]
    k[~key_mask], v[~key_mask], k[2, 1500] = np.nan, np.nan, np.nan
    out, lse = step(q, k, v, key_mask=key_mask)
    oracle.assert_close(out[0], want[0])
    assert not out[1].any() and lse[1] == -np.inf
    assert np.isnan(out[2]).all() and np.isnan(lse[2])
