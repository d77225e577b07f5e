from functools import partial

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._fused.tables import attention_inputs
from tests.kernels.strategies import attention_cases, common_cases
from tools.cases import oracle
from tools.cases.attention import (
    EVERY_OPTION,
    TOLERANCES,
    AttentionCase,
    fused,
    kept_by_dropout,
)
from tools.cases.inputs import BLOCK_SIZES, TYPES, normal


@settings(max_examples=200)
@given(case=attention_cases())
def test_matches_dense_float64(run, case):
    case.check(run)


@settings(max_examples=100)
@given(case=common_cases())
def test_the_common_case_matches_dense_float64(cuda, case):
    case.check(cuda)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("size", "d", "dv"), [(16, 64, 24), (32, 72, 128), (64, 128, 128)])
def test_the_common_case_at_each_size(cuda, size, d, dv, dtype):
    AttentionCase(size, 300, 330, d, dv, dtype, key_mask=True).check(cuda)


@pytest.mark.sanitized
@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("size", "d", "dv"), [(8, 64, 40), (16, 21, 128), (32, 256, 200), (64, 64, 64)]
)
def test_every_type_and_size(run, size, d, dv, dtype, options):
    AttentionCase(size, 130, 200, d, dv, dtype, **options).check(run)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("size", "d", "dv", "scale"),
    [(8, 128, 96, -0.7), (16, 32, 8, 0.0), (32, 80, 128, None), (64, 16, 104, 1.0)],
)
def test_16_bits_with_masks_and_offsets_alone(run, size, d, dv, scale, dtype):
    options = {"scale": scale, "key_mask": True, "q_offset": "each", "spare_queries": 70}
    AttentionCase(size, 150, 210, d, dv, dtype, batch=2, **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("options", [{}, EVERY_OPTION | {"batch": 1}], ids=["plain", "options"])
@pytest.mark.parametrize(("size", "q_len", "k_len"), [(8, 40, 1700), (32, 1700, 40)])
def test_rows_and_columns_of_many_steps(run, size, q_len, k_len, options):
    AttentionCase(size, q_len, k_len, 64, 64, "bfloat16", density=0.9, **options).check(run)


def test_tf32_accuracy(cuda):
    for d in (64, 100, 256):
        AttentionCase(32, 96, 160, d, d).check(partial(cuda, allow_tf32=True), 2e-3)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("rise", [-0.5, 0.03, 0.085, 0.5])
def test_scores_that_rise_along_the_row(run, rise, dtype):
    """A GPU rescales its sums only when a score is far past the earlier ones."""
    q, k, v = normal(0, (1, 32, 1, 16), *[(1, 512, 1, 16)] * 2, dtype=dtype)
    q[..., 0], k[0, :, 0, 0] = 4, rise * np.arange(512)
    out, lse = fused(run, P.full().layout(32, 512), q, k, v)
    want, *_, want_lse = oracle.attention(q, k, v, q, True, 0.25)
    oracle.assert_close([out, lse], [want, want_lse], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("size", [-5e4, 900, 5e4])
def test_huge_equal_scores_in_16_bits(run, size, dtype):
    (v,) = normal(0, (1, 200, 1, 16), dtype=dtype)
    means = oracle.float64(v).cumsum(axis=1) / np.arange(1, 201)[:, None, None]
    out = fused(run, P.causal().layout(200), np.full_like(v, size), np.full_like(v, 5e4), v)[0]
    oracle.assert_close(out, means, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [2, 1e4])
def test_not_one_bit_depends_on_a_later_token(run, size, dtype):
    layout, shapes = P.causal().layout(256), [(1, 256, 2, 64)] * 3
    inputs, others = 2 * np.array(normal(0, *shapes)), size * np.array(normal(1, *shapes))
    want = fused(run, layout, *inputs.astype(dtype))
    for first in (136, 200, 248):
        changed = np.concatenate([inputs[:, :, :first], others[:, :, first:]], axis=2)
        got = fused(run, layout, *changed.astype(dtype))
        oracle.assert_same_bits([x[:, :first] for x in got], [x[:, :first] for x in want])


@pytest.mark.parametrize("size", [8, 64])
def test_segments_in_any_order(run, size):
    rng, inputs = np.random.default_rng(0), normal(0, *[(1, 200, 1, 16)] * 4)
    extremes = np.array([-(2**63), -1, 2**32 - 1, 2**63 - 1])
    q_ids, k_ids = (rng.choice(extremes, 200 // n + 1).repeat(n)[None, :200] for n in (24, 5))
    layout = P.full().layout(200, block_size=size)
    out, _, *gradients, _ = fused(run, layout, *inputs, q_segments=q_ids, k_segments=k_ids)
    oracle.assert_close([out, *gradients], oracle.attention(*inputs, k_ids == q_ids.T, 0.25)[:4])


@pytest.mark.sanitized
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("q_len", "group"), [(1, 1), (1, 8), (3, 5), (2, 70)])
@pytest.mark.parametrize(("size", "dropout"), [(8, 0.0), (64, 0.0), (16, 0.25)])
def test_decoding_against_a_long_cache(run, size, dropout, q_len, group, shared):
    options = EVERY_OPTION | {"shared": shared, "segments": q_len > 1, "dropout": dropout}
    options["group"] = group if shared and not dropout else min(group, 8)
    AttentionCase(size, q_len, 1500, 32, 16, "float16", **options).check(run)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("size", "q_len", "d", "dv"), [(8, 2, 21, 70), (64, 1, 130, 3)])
def test_few_queries_whose_keys_the_cpu_reads_in_place(cpu, size, q_len, d, dv, dtype, options):
    AttentionCase(size, q_len, 701, d, dv, dtype, **options | {"kv_heads": 2}).check(cpu)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_strided_rows_which_a_gpu_groups_out_of_order(run, size, dtype):
    layout = (P.causal() & (P.strided(4 * size) | P.sinks(1))).layout(45 * size, block_size=size)
    for name in ("row_groups", "column_groups") if size < 64 else ():
        lines = attention_inputs(layout)[name][0, : 45 * size // 64, 2:].astype(int)
        assert (np.diff(lines) == 4).any(), f"{name} must join lines that are a stride apart"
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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [100, 1e3, 1e5, 1e15])
def test_the_value_gradient_at_huge_scores(run, size, dtype):
    q, k, v, d_out = normal(0, *[(1, 80, 2, 16)] * 4)
    inputs = [x.astype(dtype) for x in (size * q, size * k, v, d_out)]
    dv = fused(run, P.causal().layout(80), *inputs)[4]
    want = oracle.attention(*inputs, np.tri(80, dtype=bool), 0.25)[3]
    oracle.assert_close(dv, want, TOLERANCES[dtype])


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize("size", [-1e15, 1e6, 1e15])
def test_huge_equal_scores_share_the_gradient(run, size, dropout):
    """They are in every second row. The lse no longer tells how many they are."""
    q, k, (v, d_out) = *np.zeros((2, 1, 80, 1, 16), np.float32), normal(0, *[(1, 80, 1, 16)] * 2)
    q[0, ::2, 0, 0], k[..., 0] = size, 1
    dv = fused(run, P.causal().layout(80), q, k, v, d_out, dropout=dropout, seed=[1, 0])[4]
    kept = kept_by_dropout(dropout, (1, 0), 1, np.arange(80)[None], 80) / (1 - dropout)
    want = oracle.attention(0 * q, k, v, d_out, np.tri(80, dtype=bool), 0.25, kept=kept)[3]
    oracle.assert_close(dv, want)


@pytest.mark.parametrize("size", [2.0**12, 2.0**20, -(2.0**21), 2.0**22])
def test_the_value_gradient_has_the_forward_weights_of_close_huge_scores(run, size):
    q, k = np.ones((1, 1, 1, 1), np.float32), np.float32([size, size - 2]).reshape(1, 2, 1, 1)
    v, d_out = np.eye(2, dtype=np.float32)[None, :, None], np.float32([[[[1, 0]]]])
    dv = fused(run, P.full().layout(1, 2), q, k, v, d_out)[4]
    # A score is rounded to 2^-24 of its size, and each of the two by itself.
    assert np.log(dv[0, 0, 0, 0] / dv[0, 1, 0, 0]) == pytest.approx(2, abs=abs(size) * 2.0**-23)
    assert dv.sum() == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("small_term", [4000, -1000])
def test_the_weight_of_a_decoded_query_is_1_in_any_order_of_summing(cpu, small_term):
    q, k = np.ones((1, 1, 1, 4), np.float32), np.float32([[[[small_term, 0, 2**40, -(2**40)]]]])
    oracle.assert_close(fused(cpu, P.full().layout(1), q, k, q, q)[4], q)


def test_the_value_gradient_of_short_sequences_at_huge_scores(run):
    q, k, v, d_out = normal(0, *[(16, 4, 4, 64)] * 4)
    inputs = 1e5 * q, 1e5 * k, v, d_out
    want = oracle.attention(*inputs, np.tri(4, dtype=bool), 0.125)[3]
    oracle.assert_close(fused(run, P.causal().layout(4), *inputs)[4], want)


def test_gradients_where_the_lse_is_large_and_the_weights_are_spread(run):
    q, k, v, d_out = normal(0, *[(1, 80, 1, 16)] * 4)
    q[..., 0], k[..., 0] = 64, 64  # adds 1,024 to every score
    out, _, dq, *others, _ = fused(run, P.causal().layout(80), q, k, v, d_out)
    want = oracle.attention(q, k, v, d_out, np.tri(80, dtype=bool), 0.25)
    oracle.assert_close([out, dq[..., 1:], *others], [want[0], want[1][..., 1:], *want[2:4]], 1e-3)


def test_extreme_and_nan_scores_in_a_decoding_step(run):
    step = partial(fused, run, P.causal().layout(100, block_size=16), q_offset=[60])
    q, k, v = normal(0, (1, 1, 1, 16), *[(1, 100, 1, 16)] * 2)
    for size in (-1e15, 1e15):
        out = step(np.full_like(q, size), np.ones_like(k), v)[0]
        oracle.assert_close(out, v[:, :61].mean(axis=1, keepdims=True))
    huge = 1e5 * q, 1e5 * k, v, np.ones_like(q)
    oracle.assert_close(step(*huge)[4], oracle.attention(*huge, np.arange(100) <= 60, 0.25)[3])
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


def test_a_piece_of_a_call_draws_by_its_given_indices(run):
    zeros, positions = np.zeros((2, 32, 2, 8), np.float32), np.tile(np.arange(32), (4, 1))
    eye = np.broadcast_to(np.eye(32, dtype=np.float32)[:, None], (2, 32, 2, 32))
    options = {"dropout": 0.5, "seed": [3, 0], "batch_indices": [3, 1], "heads_indices": [4, 2]}
    got = fused(run, P.full().layout(32), zeros, zeros, eye, **options)[0] > 0
    want = kept_by_dropout(0.5, (3, 0), 5, positions, 32)[[3, 1]][:, [4, 2]]
    np.testing.assert_array_equal(got.swapaxes(1, 2), want)


def test_dropout_where_a_hash_meets_the_threshold(run):
    """Only there does the low half of a hash decide."""
    zeros, positions = np.zeros((1, 256, 1, 8), np.float32), np.arange(256)[None]
    eye, layout = np.eye(256, dtype=np.float32)[None, :, None], P.full().layout(256)
    for rate in np.float32([0.1, 0.3, 0.7, 0.9]):
        below, exact, above = (
            kept_by_dropout(float(rate) + step, (3, 0), 1, positions, 256)[0, 0]
            for step in (-(2**-16), 0, 2**-16)
        )
        got = fused(run, layout, zeros, zeros, eye, dropout=float(rate), seed=[3, 0])[0] > 0
        assert (below != above).any() and (got[0, :, 0] == exact).all()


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
