from functools import partial

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._group_tables import attention_inputs
from tests.kernels.strategies import attention_cases
from tests.support import oracle
from tests.support.attention_cases import EVERY_OPTION, TOLERANCES, AttentionCase, fused
from tests.support.inputs import BLOCK_SIZES, TYPES, normal


@settings(max_examples=250)
@given(case=attention_cases())
def test_matches_dense_float64(run, case):
    case.check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("size", "d", "dv"), [(8, 64, 40), (16, 21, 128), (32, 256, 200), (64, 64, 64)]
)
def test_every_type_and_size(run, size, d, dv, dtype, options):
    AttentionCase(size, 130, 200, d, dv, dtype, **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("q_len", "group"), [(1, 1), (1, 8), (3, 5), (2, 70)])
@pytest.mark.parametrize("size", [8, 64])
def test_decoding_against_a_long_cache(run, size, q_len, group, shared):
    options = EVERY_OPTION | {"group": group, "shared": shared, "segments": q_len > 1}
    AttentionCase(size, q_len, 1500, 32, 16, "float16", **options).check(run)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("size", "q_len", "d", "dv"), [(8, 2, 21, 70), (64, 1, 130, 3)])
def test_few_queries_whose_keys_the_cpu_reads_in_place(cpu, size, q_len, d, dv, dtype, options):
    AttentionCase(size, q_len, 701, d, dv, dtype, **options | {"kv_heads": 2}).check(cpu)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_strided_rows_which_a_gpu_groups_out_of_order(run, size, dtype):
    layout = (P.causal() & (P.strided(4 * size) | P.sinks(1))).layout(21 * size, block_size=size)
    length = min(16 * size - 3, 400)
    inputs = normal(0, *[(1, length, 1, 16)] * 4, dtype=dtype)
    out, _, *gradients, _ = fused(run, layout, *inputs)
    want = oracle.attention(*inputs, layout.to_mask()[:, :length, :length], 0.25)[:4]
    oracle.assert_close([out, *gradients], want, TOLERANCES[dtype])


def test_extreme_and_nan_scores(run):
    layout = P.causal().layout(100, block_size=16)
    q, k, v = normal(0, *[(1, 100, 1, 16)] * 3)
    means = v.cumsum(axis=1) / np.arange(1, 101)[:, None, None]
    for size in (-1e15, 1e15):
        oracle.assert_close(fused(run, layout, np.full_like(q, size), np.ones_like(k), v)[0], means)
    k[0, 50, 0, 3] = np.nan
    out, lse = fused(run, layout, q, k, v)
    assert np.isnan(out[0, 50:]).all() and np.isnan(lse[0, 50:]).all()
    assert np.isfinite(out[0, :50]).all()


def test_huge_scores_give_bounded_gradients(run):
    q, k, v = normal(0, *[(1, 32, 2, 8)] * 3)
    dv = fused(run, P.causal().layout(32), 1e5 * q, 1e5 * k, v, np.ones_like(v))[4]
    assert 0 <= dv.min() <= dv.mean() <= 1


def test_extreme_and_nan_scores_in_a_decoding_step(run):
    step = partial(fused, run, P.causal().layout(100, block_size=16), q_offset=[60])
    q, k, v = normal(0, (1, 1, 1, 16), *[(1, 100, 1, 16)] * 2)
    for size in (-1e15, 1e15):
        out = step(np.full_like(q, size), np.ones_like(k), v)[0]
        oracle.assert_close(out, v[:, :61].mean(axis=1, keepdims=True))
    dv = step(1e5 * q, 1e5 * k, v, np.ones_like(q))[4]
    assert 0 <= dv.min() <= dv.max() <= 1
    k[0, 61, 0, 3] = np.nan
    assert np.isfinite(step(q, k, v)[0]).all()
    k[0, 60, 0, 3] = np.nan
    assert np.isnan(step(q, k, v)[0]).all()


def test_float16_weights_of_a_long_row_do_not_underflow(run):
    q, k, v = np.zeros((1, 1, 1, 8), np.float16), *np.zeros((2, 1, 150_000, 1, 8), np.float16)
    dv = fused(run, P.full().layout(1, 150_000), q, k, v, q + 1500)[4]
    oracle.assert_close(dv, np.full(dv.shape, 0.01), 1e-3)


def test_dropout_draws_are_independent(run):
    layout, zeros = P.full().layout(128), np.zeros((2, 128, 2, 8), np.float32)
    eye = np.broadcast_to(np.eye(128, dtype=np.float32)[:, None], (2, 128, 2, 128))
    kept = np.stack(
        [
            fused(run, layout, zeros, zeros, eye, dropout=0.5, seed=seed)[0] > 0
            for seed in ([1, 0], [2, 0], [1, 1])
        ]
    )
    corners = kept[..., :-1] ^ kept[..., 1:]
    for draws in [kept, *(np.diff(kept, axis=axis) for axis in range(5)), np.diff(corners, axis=2)]:
        assert scipy.stats.binomtest(int(draws.sum()), draws.size).pvalue > 1e-4


def test_a_row_of_many_keys_keeps_its_accuracy(run):
    layout = P.full().layout(1, 2**16)
    q, k, v, d_out = normal(0, (1, 1, 1, 8), *[(1, 2**16, 1, 8)] * 2, (1, 1, 1, 8))
    out, _, *gradients, _ = fused(run, layout, q, k, v + 1, d_out)
    oracle.assert_close([out, *gradients], oracle.attention(q, k, v + 1, d_out, True, 8**-0.5)[:4])


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION | {"dtype": "bfloat16"}], ids=["plain", "options"]
)
def test_threads_that_share_a_key_head(cpu, threads, options):
    case, run = (
        AttentionCase(16, 500, 600, 64, 64, density=0.2, **options),
        partial(cpu, threads=threads),
    )
    oracle.assert_same_bits(case.check(run), case.check(run))


def test_heads_too_large_for_the_tile_caches(cpu):
    AttentionCase(64, 70, 300, 6000, 5000, group=1).check(cpu)


def test_the_cpu_refuses_a_bad_offset_or_entry(cpu):
    layout = P.causal().layout(32, block_size=8)
    inputs = normal(0, *[(1, 32, 1, 4)] * 4)
    for offset in (-1, 1, 2**62):
        with pytest.raises(ValueError, match=f"q_offset must be from 0 to 0 .* got {offset}"):
            fused(cpu, layout, *inputs, q_offset=[offset])
    sound = attention_inputs(layout)["rows"]
    for record, word in [(1, 0), (1, 1), (6, 0), (6, 2)]:
        rows = sound.copy()
        rows[0, record, word] = 2**31
        with pytest.raises(ValueError, match=r"rows\[0, "):
            fused(cpu, layout, *inputs, rows=rows)


def test_decoding_reads_only_its_own_row(run):
    layout = bs.Layout(np.eye(4), 8)
    rows = attention_inputs(layout)["rows"].copy()
    rows[0, [0, 1, 3]] = 2**31
    q, k, v = normal(0, (1, 1, 1, 4), *[(1, 32, 1, 4)] * 2)
    want = oracle.attention(q, k[:, 16:24], v[:, 16:24], q, True, 0.5)[0]
    oracle.assert_close(fused(run, layout, q, k, v, rows=rows, q_offset=[20])[0], want)
