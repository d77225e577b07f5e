"""The kernels that gather the queries of a key block: their chunks, panels and shares."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, Selected, fused
from tools.cases.inputs import BLOCK_SIZES, normal
from tools.cases.placements import Shifted
from tools.cases.selection import GATHERED, PerQuery


@pytest.mark.parametrize("case", GATHERED.values(), ids=list(GATHERED))
def test_few_ids_among_many_blocks(run, case):
    case.check(run)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_order_and_repeats_of_few_ids_change_no_bit(run, dtype):
    case = PerQuery(64, 100, 1400, 16, 16, dtype, count=3, causal=False, ids="ascending")
    first = replace(case, spare_ids=3).check(run)
    oracle.assert_same_bits(replace(case, scramble=1).check(run), first)


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_several_chunks_with_several_panels_a_block(cpu, size):
    options = {"batch": 1, "kv_heads": 1, "group": 3, "count": 160 // size}
    PerQuery(size, 400, 200, 17, 9, "bfloat16", **options).check(partial(cpu, threads=1))


@pytest.mark.parametrize("threads", [1, 5])
def test_every_option_across_chunks(cpu, threads):
    options = EVERY_OPTION | {"kv_heads": 1, "placement": Shifted((-70, 131), (-5, 70))}
    PerQuery(64, 600, 300, 8, 8, count=4, **options).check(partial(cpu, threads=threads))


@pytest.mark.parametrize(("kv_heads", "threads"), [(1, 2), (1, 20), (3, 2), (2, 5)])
def test_threads_change_only_the_sums_over_queries(cpu, kv_heads, threads):
    case = PerQuery(16, 300, 300, 32, 32, batch=1, kv_heads=kv_heads, count=6)
    alone, shared = (case.check(partial(cpu, threads=n)) for n in (1, threads))
    oracle.assert_same_bits(shared[:3], alone[:3])
    oracle.assert_same_bits(case.check(partial(cpu, threads=threads)), shared)


@pytest.mark.parametrize(("q_len", "group"), [(4, 6), (9, 3), (16, 2)])
def test_a_few_queries_of_many_heads(cpu, q_len, group):
    options = {"batch": 1, "kv_heads": 1, "group": group, "placement": Shifted((600,), (0,))}
    case = PerQuery(16, q_len, 640, 64, 64, "bfloat16", count=30, **options)
    alone, shared = (case.check(partial(cpu, threads=n)) for n in (1, 4))
    oracle.assert_same_bits(shared[:3], alone[:3])


@pytest.mark.parametrize("dropout", [0.0, 1e-9])
@pytest.mark.parametrize("scale", [3e3, 1e6, 1e12])
def test_weights_sum_to_one_under_a_huge_lse(cpu, scale, dropout):
    q, k, v = normal(0, (1, 90, 2, 16), *[(1, 64, 1, 16)] * 2)
    ids = np.random.default_rng(0).integers(0, 4, (1, 90, 2, 2))
    options = {"scale": np.float32(scale), "d_lse": np.zeros(q.shape[:3], np.float32)}
    if dropout:
        options |= {"dropout": dropout, "seed": np.array([1, 2])}
    selected = Selected(ids, 16, per_query=True)
    *_, dv, _ = fused(cpu, selected, q, k, v, np.ones_like(q), **options)
    np.testing.assert_allclose(dv.sum(axis=1), 90 * 2, rtol=1e-5)


def test_a_block_reaches_only_the_queries_that_chose_it(cpu):
    q, k, v, d_out = normal(0, *[(1, 96, 1, 8)] * 4)
    ids = np.arange(96).reshape(1, 96, 1, 1) % 3
    d_lse = np.zeros(q.shape[:3], np.float32)
    attend = partial(fused, cpu, Selected(ids, 32, per_query=True), d_out=d_out, d_lse=d_lse)
    clean = attend(q, k, v)
    k[:, 64:], v[:, 64:] = np.nan, np.inf
    spoiled, others = attend(q, k, v), ids[0, :, 0, 0] != 2
    rows = others, others, others, slice(64), slice(64), others
    oracle.assert_same_bits(
        *([x[:, own] for x, own in zip(xs, rows, strict=True)] for xs in (spoiled, clean))
    )


@pytest.mark.parametrize("option", ["mask", "bias"])
def test_a_block_that_is_hidden_from_a_query_does_not_reach_it(cpu, option):
    q, d_out, k, v = normal(0, *[(1, 90, 2, 8)] * 2, *[(1, 48, 1, 8)] * 2)
    rng = np.random.default_rng(0)
    visible = rng.random((1, 2, 90, 48)) < 0.7
    spared = rng.random((2, 90)) < 0.5
    visible[0, spared, 16:32] = False
    given = visible if option == "mask" else np.where(visible, 0, -np.inf).astype(np.float32)
    want, want_dq, *_ = oracle.attention(q, k, v, d_out, visible, 8**-0.5)
    k[:, 16:32], v[:, 16:32] = np.nan, np.inf
    selected = Selected(np.tile(np.arange(3), (1, 90, 1, 1)), 16, per_query=True)
    out, _, dq, *_ = fused(cpu, selected, q, k, v, d_out, **{option: given})
    oracle.assert_close(
        [out[0, spared.T], dq[0, spared.T]], [want[0, spared.T], want_dq[0, spared.T]]
    )
    assert np.isnan(out[0, ~spared.T]).all()


def spread_ids(queries, heads, blocks):
    """Two unlike blocks for each query and head."""
    draws = np.random.default_rng(0).random((1, queries, heads, blocks))
    return draws.argsort()[..., :2]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("scale", [3e3, 1e6, 1e12])
def test_weights_in_unlike_blocks_sum_to_one_under_a_huge_lse(run, scale, dtype):
    q, k, v = normal(0, (1, 90, 2, 16), *[(1, 400, 1, 16)] * 2, dtype=dtype)
    q[:, ::2] = 0  # rows whose lse is small
    selected = Selected(spread_ids(90, 2, 12), 32, per_query=True)
    *_, dv, _ = fused(run, selected, q, k, v, np.ones_like(q), scale=np.float32(scale))
    tolerance = 1e-5 if dtype == "float32" else 1e-3
    np.testing.assert_allclose(oracle.float64(dv).sum(axis=1), 90 * 2, rtol=tolerance)


def test_equal_huge_scores_weigh_alike_across_blocks(run):
    """Each query sees all of the first block and a part of its own."""
    q, k = np.ones((2, 1, 640, 1, 8), np.float32)
    (v,) = normal(0, k.shape)
    i = np.arange(640)
    selected = Selected(np.stack([0 * i, i // 64], -1)[None, :, None], 64, True, True)
    visible = ((i < 64) | (i // 64 == i[:, None] // 64)) & (i <= i[:, None])
    want = visible @ oracle.float64(v[0, :, 0]) / visible.sum(axis=1, keepdims=True)
    oracle.assert_close(fused(run, selected, q, k, v, scale=np.float32(2**30))[0][0, :, 0], want)


def test_unlike_choices_keep_a_spoiled_block_from_the_other_queries(run):
    q, k, v, d_out = normal(0, *[(1, 384, 1, 8)] * 4, dtype="bfloat16")
    ids = spread_ids(384, 1, 12)
    attend = partial(fused, run, Selected(ids, 32, per_query=True), d_out=d_out)
    clean = attend(q, k, v)
    k[:, :32], v[:, :32] = np.nan, np.inf
    spoiled, others = attend(q, k, v), ids[0, :, 0].all(axis=1)
    for n in 0, 1, 2, 5:  # the results that have a row for each query
        oracle.assert_same_bits([spoiled[n][:, others]], [clean[n][:, others]])
        assert np.isnan(oracle.float64(spoiled[n][:, ~others])).all()


def test_keys_after_the_last_query_may_hold_anything(cuda):
    q, d_out, k, v = normal(0, *[(1, 300, 1, 8)] * 2, *[(1, 384, 1, 8)] * 2, dtype="bfloat16")
    selected = Selected(spread_ids(300, 1, 12), 32, True, True)
    attend = partial(fused, cuda, selected, d_out=d_out, q_offset=[0])
    clean = attend(q, k, v)
    k[:, 300:], v[:, 300:] = np.nan, np.inf
    oracle.assert_same_bits(attend(q, k, v), clean)


@pytest.mark.parametrize(
    "places", [{"q_offset": [0, -1]}, {"q_offset": [0], "k_offset": [0, 2**24]}]
)
def test_a_bad_offset_makes_all_results_of_its_sample_nan(cuda, places):
    inputs = normal(0, *[(2, 384, 1, 8)] * 4)
    for result in fused(cuda, Selected(spread_ids(384, 1, 12), 32, False, True), *inputs, **places):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


def test_small_float16_weights_keep_their_share_of_dv(run):
    """All keys but the first of each block have weights of about 2^-23."""
    q, k, v = np.zeros((3, 1, 384, 1, 8), np.float16)
    q[..., 0], k[:, ::32, :, 0] = 1, 15
    ids, d_out = spread_ids(384, 1, 12), np.full_like(q, 1024)
    dv = fused(run, Selected(ids, 32, per_query=True), q, k, v, d_out, scale=np.float32(1))[4]
    want = 1024 * np.bincount(ids.ravel()) / (2 * np.exp(15) + 62)
    np.testing.assert_allclose(dv[0, 1::32, 0, 0], want, rtol=2e-3)
