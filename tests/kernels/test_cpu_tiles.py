"""The CPU's tiles of queries: rows that share one, narrow ones, and tiles that walk in bundles."""

from functools import partial

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._fused.tables import attention_inputs
from tools.cases import oracle
from tools.cases.attention import TOLERANCES, AttentionCase, Dense, Selected, fused
from tools.cases.inputs import normal, random_mask


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [8, 16, 32, 64])
def test_blocks_with_wholly_hidden_parts(cpu, size, dtype):
    mask = random_mask(0, 2, 150, 170, 8, density=0.5)
    q, k, v, d_out = normal(0, *[(1, n, 2, 24) for n in (141, 170, 170, 141)], dtype=dtype)
    out, _, *gradients, _ = fused(
        cpu, bs.Layout.from_mask(mask, size), q, k, v, d_out, q_offset=[5]
    )
    want = oracle.attention(q, k, v, d_out, mask[:, 5:146], 24**-0.5)[:4]
    oracle.assert_close([out, *gradients], want, TOLERANCES[dtype])


@pytest.mark.parametrize("size", [8, 16, 32])
def test_a_row_does_not_read_the_blocks_of_others_in_its_tile(cpu, size):
    layout = P.causal().layout(64, block_size=size)
    q, k, v = normal(0, *[(1, 64, 1, 8)] * 3)
    want = fused(cpu, layout, q, k, v, q)
    k[0, -1] = v[0, -1] = np.nan
    got = fused(cpu, layout, q, k, v, q)
    oracle.assert_same_bits([x[:, :-size] for x in got[:3]], [x[:, :-size] for x in want[:3]])


@pytest.mark.sanitized
@pytest.mark.parametrize("size", [16, 64])
def test_every_set_of_units_that_may_see_a_run_of_keys(cpu, size):
    seeing = np.arange(256) >> np.arange(8)[:, None] & 1 == 1  # [unit of queries, unit of keys]
    mask = seeing.repeat(8, axis=0).repeat(8, axis=1)[None]
    q, k, v, d_out = normal(0, *[(1, n, 1, 24) for n in (64, 2048, 2048, 64)])
    out, _, *gradients, _ = fused(cpu, bs.Layout.from_mask(mask, size), q, k, v, d_out)
    oracle.assert_close([out, *gradients], oracle.attention(q, k, v, d_out, mask, 24**-0.5)[:4])


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("size", "pattern"),
    [
        (64, P.block_diagonal(64)),
        (16, P.window(64, 0)),
        (8, P.window(3, 3)),
        (8, P.window(64, 64) & P.strided(32)),
    ],
    ids=str,
)
def test_key_tiles_that_take_turns_in_a_few_places(cpu, size, pattern):
    AttentionCase(size, 700, 700, kv_heads=2, group=1, pattern=pattern).check(cpu)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("size", "d", "dv"), [(8, 1, 70), (8, 131, 6), (16, 35, 128), (16, 2, 17)])
def test_narrow_tiles_with_depths_that_fill_no_vector(cpu, size, d, dv, dtype):
    rng = np.random.default_rng(0)
    mask = (rng.random((1, 12, 40)) < 0.3).repeat(size, axis=1).repeat(size, axis=2)
    mask = mask[:, : 11 * size + 3, : 39 * size + 5]
    mask[:, size : size + 8, : 20 * size] = False
    _, queries, keys = mask.shape
    shapes = [(1, queries, 2, d), (1, keys, 2, d), (1, keys, 2, dv), (1, queries, 2, dv)]
    inputs = normal(0, *shapes, dtype=dtype)
    out, _, *gradients, _ = fused(cpu, bs.Layout.from_mask(mask, size), *inputs)
    want = oracle.attention(*inputs, mask, d**-0.5)[:4]
    oracle.assert_close([out, *gradients], want, TOLERANCES[dtype])


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize(("queries", "per_query"), [(17, False), (100, False), (300, True)])
def test_narrow_tiles_find_the_weights_that_another_kernel_used(cpu, size, queries, per_query):
    """Each query's largest score is so huge that a sum in another order misses it by far."""
    q, k, v = normal(0, (1, queries, 1, 64), *[(1, 4096, 1, 64)] * 2)
    rows = -(-queries // size)
    ids = np.random.default_rng(0).integers(0, 4096 // size, (1, rows, 1, 3))
    selected = Selected(
        ids.repeat(size, axis=1)[:, :queries] if per_query else ids, size, False, per_query
    )
    options = {"scale": np.float32(1e7), "alibi_slopes": np.zeros(1, np.float32), "learned": True}
    dv = fused(cpu, selected, q, k, v, np.ones_like(q), **options)[4]
    np.testing.assert_allclose(dv.sum(axis=1), queries, rtol=1e-5)


@pytest.mark.parametrize("softcap", [0.0, 1e12])
@pytest.mark.parametrize(("queries", "keys"), [(12, 512), (20, 100), (20, 512), (64, 4096)])
@pytest.mark.parametrize("size", [8, 64])
def test_weights_sum_to_1_under_a_bias_that_cancels_huge_scores(cpu, size, queries, keys, softcap):
    """The lse is then small, and far from the scores of a kernel that rounds them otherwise."""
    q, k, v = normal(0, (1, queries, 1, 32), *[(1, keys, 1, 32)] * 2)
    tops = 1e8 * (oracle.float64(q)[0, :, 0] @ k[0, :, 0].T).max(axis=1, keepdims=True)
    bias = np.float32(-tops).repeat(keys, axis=1)[None, None]
    options = {"scale": np.float32(1e8), "bias": bias, "softcap": softcap}
    dv = fused(cpu, Dense(size), q, k, v, np.ones_like(q), **options)[4]
    np.testing.assert_allclose(dv.sum(axis=1), queries, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_short_sequences_in_batches_of_tasks(cpu, threads):
    case = AttentionCase(64, 49, 49, 32, 32, batch=70, kv_heads=3, group=1, pattern=P.full())
    case.check(partial(cpu, threads=threads))


@pytest.mark.parametrize(("size", "threads"), [(8, 1), (64, 2)])
def test_bundles_of_long_rows(cpu, size, threads):
    layout = P.causal().layout(1900, block_size=size)
    queries, keys = (1, 400, 5, 128), (1, 1900, 1, 128)
    q, k, v, d_out = normal(0, queries, keys, keys, queries)
    out, _, *gradients, _ = fused(
        partial(cpu, threads=threads), layout, q, k, v, d_out, q_offset=[1500]
    )
    want = oracle.attention(q, k, v, d_out, np.tri(400, 1900, 1500, bool), 128**-0.5)[:4]
    oracle.assert_close([out, *gradients], want)


@pytest.mark.sanitized
@pytest.mark.parametrize(
    ("place", "value"),
    [
        pytest.param((0, 0, 0), 2**31, id="offset"),
        pytest.param((0, 0, 2), 2**31, id="row past the layout"),
        pytest.param((0, 0, 2), 5, id="row twice"),
        pytest.param((0, 0, 2), 2**32 - 1, id="row missing"),
        pytest.param((1, 0, 2), 0, id="other row in another head"),
        pytest.param((1, 3, 0), 2**31, id="key block"),
        pytest.param((0, 3, 0), 0, id="key blocks out of order"),
        pytest.param((0, 2, 2), 2**31, id="mask id"),
    ],
)
def test_damaged_row_groups_are_refused(cpu, place, value):
    layout = P.causal().layout(128, block_size=16)
    groups = attention_inputs(layout)["row_groups"].repeat(2, axis=0)
    groups[place] = value
    with pytest.raises(ValueError, match="row_groups"):
        fused(cpu, layout, *normal(0, *[(1, 128, 2, 4)] * 3), row_groups=groups)
