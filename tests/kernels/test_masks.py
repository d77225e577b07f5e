"""The fused ops without a layout, and under a mask, against dense float64."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings

from blocksparse import patterns
from tests.kernels.strategies import dense_cases, masked_cases
from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, TOLERANCES, AttentionCase, Dense, Selected, fused
from tools.cases.biases import Biases
from tools.cases.inputs import TYPES, normal
from tools.cases.masks import Mask
from tools.cases.placements import Packed, Paged, Shifted
from tools.cases.reordering import reordered
from tools.cases.selection import DenseCase, SelectionCase

SPARSITIES = {
    "dense": partial(DenseCase, 64),
    "causal": partial(DenseCase, 64, causal=True),
    "layout": partial(AttentionCase, 16),
    "selection": partial(SelectionCase, 32, causal=True, per_query=True, id_heads="kv_heads"),
}
each_sparsity = pytest.mark.parametrize("case", SPARSITIES.values(), ids=list(SPARSITIES))
BAND = 1024 * 64  # positions for which a GPU makes tables at a time


@settings(max_examples=40)
@given(case=dense_cases())
def test_without_a_layout(run, case):
    case.check(run)


@settings(max_examples=80)
@given(case=masked_cases())
def test_under_a_mask(run, case):
    case.check(run)


@pytest.mark.sanitized
@each_sparsity
@pytest.mark.parametrize(
    "placement",
    [Shifted((-37, 130), (-37, 83)), Packed((70, 0, 3, 90), (100, 9, 3, 64), (5, 2))],
    ids=["shifted", "packed"],
)
def test_with_every_option(run, case, placement):
    biases = Biases(reach=9, broadcast=(0,), patchy=True)
    case(90, 140, 8, 8, placement=placement, mask=Mask((1,)), biases=biases, **EVERY_OPTION).check(
        run
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [16, 64])
@pytest.mark.parametrize(
    "placement",
    [Shifted((-37, 130), (-37, 83)), Packed((70, 0, 3, 150), (100, 9, 3, 200), (5, 2))],
    ids=["shifted", "packed"],
)
def test_a_mask_with_one_row_for_each_head(run, placement, size, causal):
    options = {"placement": placement, "causal": causal, "mask": Mask((2,))}
    DenseCase(size, 150, 270, 8, 8, batch=2, **options).check(run)


@each_sparsity
@pytest.mark.parametrize("broadcast", [(0, 1), (0,), (1,)], ids=str)
def test_a_shared_mask_with_padding_and_a_bias_that_are_not(run, case, broadcast):
    case = case(90, 140, 8, 8, batch=2, mask=Mask(broadcast), key_mask=True)
    case.check(run)
    replace(case, biases=Biases(broadcast=(), patchy=True)).check(run)


@each_sparsity
@pytest.mark.parametrize("broadcast", [(1,), (1, 2), (0, 2)], ids=str)
def test_the_fastest_kernels(run, case, broadcast):
    case(192, 192, 64, 64, "bfloat16", batch=2, group=1, kv_heads=2, mask=Mask(broadcast)).check(
        run
    )


@each_sparsity
@pytest.mark.parametrize(
    "hiding",
    [{"mask": Mask((1,))}, {"mask": Mask()}, {"biases": Biases(broadcast=(), patchy=True)}],
    ids=["mask", "mask for each head", "bias for each head"],
)
def test_decoding_against_more_blocks_than_are_read_at_once(run, case, hiding):
    case = case(2, 4500, 8, 8, group=4, **hiding)
    is_selected = isinstance(case, SelectionCase)  # which has no length, so it may start far on
    replace(case, placement=Shifted((4400 if is_selected else 30,), (0,))).check(run)


@pytest.mark.parametrize("size", [8, 32])
def test_pages_that_are_smaller_than_a_tile(run, size):
    DenseCase(size, 100, 0, 8, 8, causal=True, placement=Paged((150, 100), missing=0.2)).check(run)


def _sparsity(kind, length):
    every_block = np.tile(np.arange(length // 16), (1, length // 16, 1, 1))
    return {
        "dense": Dense(),
        "layout": patterns.full().layout(length, block_size=32),
        "selection": Selected(every_block, 16),
    }[kind]


@pytest.mark.parametrize("kind", ["dense", "layout", "selection"])
@pytest.mark.parametrize("hider", ["mask", *TYPES])
@pytest.mark.parametrize("rows", [1, 192])
def test_a_hidden_block_is_not_computed(run, kind, hider, rows):
    """Each sample hides other keys, and those hold NaN."""
    dtype = "float32" if hider == "mask" else hider
    q, k, v, d_out = normal(0, *[(2, 192, 1, 8)] * 4, dtype=dtype)
    is_hidden = np.arange(192) // 64 == np.array([[0], [2]])
    visible = ~is_hidden[:, None, None] & (np.random.default_rng(0).random((rows, 192)) < 0.9)
    want = oracle.attention(q, k, v, d_out, visible, 8**-0.5)[:4]
    k[is_hidden] = v[is_hidden] = np.nan
    bias = np.where(visible, 0, -np.inf).astype(dtype)
    if dtype != "float16":  # whose least value is an ordinary bias
        bias[..., ::3] = np.maximum(bias[..., ::3], ml_dtypes.finfo(dtype).min)
    option = {"mask": visible} if hider == "mask" else {"bias": bias}
    out, _, dq, dk, dv, _ = fused(run, _sparsity(kind, 192), q, k, v, d_out, **option)
    oracle.assert_close([out, dq, dk, dv], want, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TYPES)
def test_one_finite_bias_keeps_its_block(run, dtype):
    """Each sample has it elsewhere, in rows that start anywhere in memory."""
    places = [(0, 0), (63, 63), (64, 64), (69, 70), (5, 69), (68, 33)]
    q, k, v = normal(0, (6, 70, 1, 8), *[(6, 71, 1, 8)] * 2, dtype=dtype)
    bias, want = np.full((6, 1, 70, 71), -np.inf, dtype), np.zeros(q.shape)
    for sample, (i, j) in enumerate(places):
        bias[sample, 0, i, j], want[sample, i] = -3, v[sample, j]
    oracle.assert_close(fused(run, Dense(), q, k, v, bias=bias)[0], want, TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("dtype", "bias"), [("float32", -2e38), ("bfloat16", -2e38), ("float16", -65504)]
)
def test_a_very_low_bias_that_does_not_hide_keeps_its_block(run, dtype, bias):
    q, k, v = normal(0, *[(1, 64, 1, 8)] * 3, dtype=dtype)
    out = fused(run, Dense(), 0 * q, k, v, bias=np.full((1, 1, 64, 64), bias, dtype))[0]
    want = np.broadcast_to(oracle.float64(v).mean(axis=1, keepdims=True), v.shape)
    oracle.assert_close(out, want, TOLERANCES[dtype])


@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("queries", [1, 5, 75])
def test_the_unwritten_end_of_a_cache_may_hold_anything(run, queries, with_mask):
    first = np.array([0, 98])
    q, k, v, d_out = normal(0, (2, queries, 2, 8), *[(2, 256, 1, 8)] * 2, (2, queries, 2, 8))
    visible = np.arange(256) <= np.add.outer(first, np.arange(queries))[:, None, :, None]
    mask = np.random.default_rng(0).random((1, 2, queries, 256)) < (0.8 if with_mask else 1)
    want = oracle.attention(q, k, v, d_out, visible & mask, 8**-0.5)[:4]
    k[~visible[:, 0, -1]] = v[~visible[:, 0, -1]] = np.nan
    options = {"q_offset": first, "mask": mask} if with_mask else {"q_offset": first}
    out, _, dq, dk, dv, _ = fused(run, Dense(causal=True), q, k, v, d_out, **options)
    oracle.assert_close([out, dq, dk, dv], want)


@pytest.mark.parametrize(
    "case",
    [
        DenseCase(64, BAND + 70, 3, 1, 1, group=1, mask=Mask(), biases=Biases(2, broadcast=())),
        DenseCase(64, 20, BAND + 70, 1, 1, group=1, mask=Mask()),
        DenseCase(64, 0, 0, 1, 1, group=1, causal=True, placement=Packed((2, 0, 0) * 200)),
    ],
    ids=["queries", "keys", "sequences"],
)
def test_more_groups_than_one_band_has(cuda, case):
    replace(case, dtype="float16").check(cuda)


def test_a_mask_cannot_be_given_with_an_order(cpu):
    layout = reordered(patterns.strided(8), 64, block_size=8)._passes[0]
    q, mask = normal(0, (1, 64, 1, 8))[0], np.ones((1, 1, 64, 64), bool)
    with pytest.raises(ValueError, match="q_order cannot be given with mask"):
        fused(cpu, layout, q, q, q, mask=mask)
