"""The CPU kernel that gathers the queries of a key block: its chunks, panels and shares."""

from functools import partial

import numpy as np
import pytest

from tests.support import oracle
from tests.support.attention_cases import EVERY_OPTION, Selected, fused
from tests.support.inputs import BLOCK_SIZES, normal
from tests.support.placements import Shifted
from tests.support.selection_cases import SelectionCase

PerQuery = partial(SelectionCase, per_query=True, causal=True)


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
