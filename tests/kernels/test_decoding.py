"""The CPU's path for a few queries a sequence: its parts, its bands of heads and its key lists."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from blocksparse import patterns as P
from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, TOLERANCES, AttentionCase, Dense, fused
from tools.cases.inputs import TYPES, normal
from tools.cases.placements import Packed, Paged, Shifted
from tools.cases.selection import DenseCase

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
@pytest.mark.parametrize(
    ("queries", "kv_heads", "k_len", "d"),
    [(2, 1, 10_000, 8), (2, 5, 1100, 16), (2, 7, 70, 256), (19, 5, 1100, 16)],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_bit_depends_on_threads_or_strides(cpu, queries, kv_heads, k_len, d, dtype):
    case = AttentionCase(64, queries, k_len, d, d, dtype, kv_heads=kv_heads, pattern=P.full())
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


@pytest.mark.sanitized
@both_option_sets
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("d", "dv", "group"), [(64, 96, 13), (5, 41, 17), (80, 16, 14)])
def test_copied_spans_in_every_tile_and_band(cpu, d, dv, group, dtype, options):
    """From 13 queries of a key head on, a span is copied. The last one has an odd count."""
    case = AttentionCase(
        16, 1, 150 + 2 * group + 1, d, dv, dtype, kv_heads=2, group=group, **options
    )
    case.check(cpu)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("queries", "group", "options"),
    [(17, 1, {}), (16, 9, EVERY_OPTION), (50, 5, {"shared": False}), (128, 1, {})],
    ids=["17", "slices of heads", "slices of unlike heads", "128"],
)
def test_a_chunk_against_a_long_cache(cpu, queries, group, options, dtype):
    keys = queries**2 // 2 + 1111
    options = options | {"density": 0.99, "placement": Shifted((37,), (0,)), "group": group}
    AttentionCase(32, queries, keys, 16, 16, dtype, **options).check(cpu)


def test_a_pack_of_a_chunk_and_single_queries(cpu):
    placement = Packed((1, 18, 3), (900, 700, 133), padding=(2, 5))
    DenseCase(64, d=24, dv=40, placement=placement, kv_heads=3, group=2).check(cpu)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_backward_kernel_agrees_with_the_lse_of_a_chunk(cpu, dtype):
    """Huge terms cancel, so each order of a dot product's sum gives other scores. The weights of a
    query sum to 1 only if both kernels have the same."""
    q, k, v = normal(0, (1, 20, 1, 32), *[(1, 700, 1, 32)] * 2, dtype=dtype)
    q[..., [0, 21]], k[..., 0], k[..., 21] = 2048, 2048, -2048
    dv = fused(cpu, Dense(), q, k, v, np.ones_like(q))[4]
    oracle.assert_close(oracle.float64(dv).sum(1), np.full((1, 1, 32), 20), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_last_value_of_an_odd_span_is_paired_with_no_other(cpu, dtype):
    q, k, v = normal(0, (1, 17, 1, 32), *[(1, 704, 1, 32)] * 2, dtype=dtype)
    v[:, 660, 0, 0], k[:, 661:], v[:, 661:] = np.inf, np.nan, np.nan
    out = oracle.float64(fused(cpu, Dense(causal=True), q, k, v, q_offset=[644])[0])
    assert out[0, -1, 0, 0] == np.inf and np.isfinite(out[..., 1:]).all()
