"""On a GPU, rows and columns of more than 2,048 positions are split over thread blocks."""

import numpy as np
import pytest

from blocksparse import patterns as P
from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, TOLERANCES, AttentionCase, fused
from tools.cases.biases import Biases
from tools.cases.inputs import normal
from tools.cases.placements import Packed, Paged
from tools.cases.selection import SelectionCase

LONG = 3200
GLOBAL = {"pattern": P.bigbird(64, 1, 1, 0), "group": 1}
CASES = {
    "global tokens": AttentionCase(64, LONG, LONG, 64, 64, "bfloat16", **GLOBAL),
    "small blocks": AttentionCase(16, LONG - 9, LONG - 9, 96, 24, "float16", **GLOBAL),
    "few queries": AttentionCase(32, 70, LONG, 128, 128, "bfloat16", density=0.9),
    "few keys, grouped heads": AttentionCase(32, 900, 70, 128, 128, "bfloat16", group=4),
    "long rows in pieces": AttentionCase(64, 40, LONG, 256, 136, density=1, group=1),
    "long columns in pieces": AttentionCase(64, LONG, 40, 136, 256, density=1, group=1),
    "rows with options": AttentionCase(32, 70, LONG, dtype="bfloat16", density=0.9, **EVERY_OPTION),
    "columns with options": AttentionCase(
        32, LONG, 70, dtype="float16", density=0.9, **EVERY_OPTION
    ),
    "biases": AttentionCase(64, 70, LONG, dtype="bfloat16", density=1, biases=Biases(20)),
    "packed": AttentionCase(64, dtype="bfloat16", placement=Packed((70, 0, 2500)), **GLOBAL),
    "paged": AttentionCase(64, 40, dtype="bfloat16", density=1, placement=Paged((LONG, 77))),
    "selected rows": SelectionCase(64, 70, LONG, dtype="bfloat16", count=120),
    "selected columns": SelectionCase(64, LONG, 100, dtype="bfloat16", count=6),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_dense_float64(cuda, name):
    CASES[name].check(cuda)


def test_the_same_bits_each_time(cuda):
    case = CASES["few queries"]
    oracle.assert_same_bits(case.check(cuda), case.check(cuda))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_splits_with_far_apart_scores_and_a_coarse_lse(cuda, dtype):
    """The first split sees nothing, and the others' weights need each other's sums."""
    q, k, v, d_out = normal(0, *[(1, n, 1, 16) for n in (40, LONG, LONG, 40)], dtype=dtype)
    bias = np.linspace(4090, 4100, LONG, dtype=np.float32)[None, None, None]
    real = np.arange(LONG)[None] >= 1200
    want = oracle.biased_attention(q, k, v, d_out, real, 0.25, 0.0, bias=bias)[:4]
    layout = P.full().layout(40, LONG)
    out, _, dq, dk, dv, _ = fused(cuda, layout, q, k, v, d_out, bias=bias, key_mask=real)
    oracle.assert_close(
        [out, dq, dk, dv], want, max(TOLERANCES[dtype], 1e-3)
    )  # 4,096 has ulps of 5e-4


def test_bad_bounds_give_nan_in_split_groups_too(cuda):
    inputs = normal(0, *[(1, 2600, 1, 16)] * 4, dtype="bfloat16")
    bounds = dict.fromkeys(["q_bounds", "k_bounds"], np.array([0, 2500, 2400, 2600]))
    results = fused(cuda, GLOBAL["pattern"].layout(2560), *inputs, **bounds)
    assert all(np.isnan(oracle.float64(x)).all() for x in results)
