"""Under a causal rule, the keys after the last query may hold anything: a cache's unwritten end."""

import numpy as np
import pytest

from blocksparse import patterns as P
from tools.cases import oracle
from tools.cases.attention import TOLERANCES, Selected, fused
from tools.cases.inputs import normal

CACHE, SIZE = 256, 64


def sparsity(kind, block_size, queries):
    if kind == "layout":
        return P.causal().layout(CACHE, block_size=block_size)
    rows = queries if kind == "per query" else -(-queries // block_size)
    every_block = np.tile(np.arange(CACHE // block_size), (1, rows, 1, 1))
    return Selected(every_block, block_size, causal=True, per_query=kind == "per query")


def poisoned(first, queries, dtype, allowed=True):
    """[q, k, v, d_out] for two samples with these first positions, and [out, dq, dk, dv]."""
    q, k, v, d_out = normal(
        0, (2, queries, 2, SIZE), *[(2, CACHE, 1, SIZE)] * 2, (2, queries, 2, SIZE), dtype=dtype
    )
    visible = np.arange(CACHE) <= np.add.outer(first, np.arange(queries))[:, None, :, None]
    want = oracle.attention(q, k, v, d_out, visible & allowed, SIZE**-0.5)[:4]
    unwritten = ~visible[:, 0, -1]
    k[unwritten], v[unwritten] = np.nan, np.inf
    return [q, k, v, d_out], want


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["layout", "selection", "per query"])
@pytest.mark.parametrize("block_size", [8, 32, 64])
@pytest.mark.parametrize(
    ("first", "queries"), [([0, 98], 1), ([61, 130], 5), ([0, 64], 32), ([0, 27], 75)]
)
def test_it_changes_no_result(run, first, queries, block_size, kind, dtype):
    inputs, want = poisoned(first, queries, dtype)
    out, _, dq, dk, dv, d_scale = fused(
        run, sparsity(kind, block_size, queries), *inputs, q_offset=first
    )
    oracle.assert_close([out, dq, dk, dv], want, TOLERANCES[dtype])
    assert np.isfinite(d_scale).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_changes_no_result_where_each_query_has_its_own_block_alone(run, dtype):
    """With so few ids, a GPU gathers the queries of each block."""
    first, queries = [0, 27], 203
    own = np.add.outer(first, np.arange(queries)) // 16
    inputs, want = poisoned(first, queries, dtype, own[:, None, :, None] == np.arange(CACHE) // 16)
    chosen = Selected(own[..., None, None], 16, causal=True, per_query=True)
    out, _, dq, dk, dv, _ = fused(run, chosen, *inputs, q_offset=first)
    oracle.assert_close([out, dq, dk, dv], want, TOLERANCES[dtype])


@pytest.mark.parametrize("queries", [1, 43])
def test_it_changes_no_result_in_pages(run, queries):
    (q, k, v, _), want = poisoned([0, 98], queries, "bfloat16")
    pools = (x.reshape(-1, 64, 1, SIZE) for x in (k, v))
    pages = {
        "page_table": np.arange(8).reshape(2, 4),
        "k_lengths": [CACHE] * 2,
        "q_offset": [0, 98],
    }
    out, _ = fused(run, sparsity("layout", 32, queries), q, *pools, **pages)
    oracle.assert_close(out, want[0], TOLERANCES["bfloat16"])


@pytest.mark.parametrize("first_key", [1, 7, 9])
def test_it_changes_no_result_where_the_keys_start_inside_a_block(run, first_key):
    inputs, want = poisoned([1, 2], 3, "bfloat16")
    offsets = {"q_offset": [first_key + 1, first_key + 2], "k_offset": [first_key]}
    out, _, dq, dk, dv, _ = fused(run, P.causal().layout(2 * CACHE), *inputs, **offsets)
    oracle.assert_close([out, dq, dk, dv], want, TOLERANCES["bfloat16"])


@pytest.mark.parametrize("queries", [1, 43])
def test_later_keys_still_count_where_they_are_visible(run, queries):
    layout = P.window(9, 2).layout(CACHE, block_size=32)
    q, k, v = normal(0, (1, queries, 1, SIZE), *[(1, CACHE, 1, SIZE)] * 2, dtype="bfloat16")
    v[:, 98 + queries + 1] = np.nan  # the last key of the last query
    assert np.isnan(oracle.float64(fused(run, layout, q, k, v, q_offset=[98])[0][0, -1])).all()
