"""The ops that choose blocks within a text, against a float64 ranking of one query at a time."""

import numpy as np
import pytest

from blocksparse._kernels import FORMAT_VERSION
from tests.kernels.test_packed_selections import BAD_BOUNDS
from tests.kernels.test_top_blocks import tensors

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["any", "causal"])


def chosen(run, q, k, size=8, count=4, causal=False, per_key_head=False, **inputs):
    op = "BlocksparsePackedTopBlocks" if "q_bounds" in inputs else "BlocksparseTopBlocks"
    attributes = {"version": FORMAT_VERSION, "block_size": size, "count": count, "per_query": 1}
    attributes |= {"causal": int(causal), "per_key_head": int(per_key_head)}
    inputs = {name: np.asarray(x) for name, x in inputs.items()}
    return run(op, {"q": q, "k": k, **inputs}, attributes)[0].view(np.int32)


def views(q, k, causal, inputs):
    """For each query: its sample, row and position, and the rows and positions of its keys."""
    q_bounds, k_bounds = (
        inputs.get(f"{n}_bounds", [0, x.shape[1]]) for n, x in [("q", q), ("k", k)]
    )
    for sample, part in np.ndindex(len(q), len(q_bounds) - 1):
        q_offset, k_offset = (
            np.take(inputs.get(name, 0), sample + part, mode="wrap")
            for name in ("q_offset", "k_offset")
        )
        rows = np.arange(k_bounds[part], k_bounds[part + 1])
        j = k_offset + rows - k_bounds[part]
        for i, row in enumerate(range(q_bounds[part], q_bounds[part + 1]), q_offset):
            seen = (j >= 0) & (i >= 0) & ((j <= i) | (not causal))
            if "text_mask" in inputs:
                seen &= inputs["text_mask"][sample, rows]
            if "q_segments" in inputs:
                seen &= inputs["k_segments"][sample, rows] == inputs["q_segments"][sample, row]
            yield sample, row, i, rows[seen], j[seen], k_offset


def check(run, q, k, size=8, count=4, causal=False, per_key_head=False, **inputs):
    got = chosen(run, q, k, size, count, causal, per_key_head, **inputs)
    want, heads = np.full_like(got, -1), got.shape[2]
    for sample, row, i, rows, j, k_offset in views(q, k, causal, inputs):
        blocks, starts, sizes = np.unique(j // size, return_index=True, return_counts=True)
        if len(blocks) == 0:
            continue
        means = np.add.reduceat(k[sample, rows].astype(float), starts) / sizes[:, None, None]
        queries = q[sample, row].astype(float).reshape(heads, -1, q.shape[3]).mean(1)
        scores = np.einsum("hd,nhd->hn", queries, means.repeat(heads // k.shape[2], 1))
        if causal:
            scores[:, blocks == i // size] = np.inf
            if blocks[0] == 0 or blocks[0] > k_offset // size:
                scores[:, 0] = np.inf
        best = np.sort(blocks[(-scores).argsort(kind="stable")[:, :count]])
        want[sample, row, :, : best.shape[1]] = best
    np.testing.assert_array_equal(got, want)
    return got


def segments(*lengths):
    return np.repeat(np.arange(len(lengths)) << 40, lengths)[None]


@causal_or_not
@pytest.mark.parametrize("per_key_head", [False, True])
@pytest.mark.sanitized
def test_packed_sequences(run, causal, per_key_head):
    q, k = tensors(200, 200, heads=4, kv_heads=2, batch=1)
    q[:, 190:] = k[:, 190:] = np.nan
    bounds = [0, 75, 75, 78, 79, 190]
    check(run, q, k, 8, 4, causal, per_key_head, q_bounds=bounds, k_bounds=bounds)


@causal_or_not
@pytest.mark.parametrize("k_bounds", [[0, 900, 901, 1000, 1800], [0, 3, 3, 200, 9000]], ids=str)
def test_a_few_packed_queries_against_many_blocks(run, causal, k_bounds):
    q, k = tensors(12, k_bounds[-1], heads=1, batch=1)
    places = {"q_bounds": [0, 3, 4, 4, 11], "k_bounds": k_bounds, "q_offset": np.diff(k_bounds) + 5}
    check(run, q, k, count=9, causal=causal, **places)


@pytest.mark.parametrize(("bounds", "k_len"), [([0], 9), ([0, 0], 9), ([0, 0], 0)])
def test_a_pack_of_nothing(run, bounds, k_len):
    assert (chosen(run, *tensors(9, k_len, batch=1), q_bounds=bounds, k_bounds=bounds) == -1).all()


@causal_or_not
@pytest.mark.parametrize(("size", "d", "dtype"), [(8, 13, "float32"), (64, 256, "bfloat16")])
@pytest.mark.sanitized
def test_another_document_sways_nothing(run, causal, size, d, dtype):
    ids = segments(size + 3, 6 * size + 1, 2, 2 * size)
    q, k = tensors(ids.size, ids.size, d, heads=1, batch=1, dtype=dtype)
    options = {"size": size, "causal": causal, "q_segments": ids, "k_segments": ids}
    before, is_own = check(run, q, k, **options), ids == 1 << 40
    k[~is_own] = np.nan
    np.testing.assert_array_equal(chosen(run, q, k, **options)[is_own], before[is_own])


@causal_or_not
def test_segments_that_are_whole_or_that_recur(cpu, causal):
    ids = np.repeat([3, 1, 7, 5, 7, 2, 9], [67, 80, 50, 3, 61, 5, 70])[None]
    q, k = tensors(ids.size, ids.size, heads=1, batch=1)
    check(cpu, q, k, causal=causal, q_segments=ids, k_segments=ids)


@causal_or_not
@pytest.mark.parametrize(
    "places",
    [
        {"q_offset": [-5, 230], "k_offset": [-21, 0]},
        {"q_offset": [150], "k_offset": [70, 3]},
        {"q_offset": [100, 7], "q_bounds": [0, 21, 40], "k_bounds": [0, 130, 280]},
    ],
    ids=["padding", "dropped keys", "pack"],
)
@pytest.mark.parametrize("stretch", [1, 50], ids=["interleaved", "in stretches"])
@pytest.mark.sanitized
def test_segments_with_every_option(run, causal, places, stretch):
    rng, batch = np.random.default_rng(0), 1 if "q_bounds" in places else 2
    q, k = tensors(40, 300, heads=4, kv_heads=2, batch=batch)
    mask = rng.random((batch, 300)) < 0.6
    k[~mask] = np.nan
    of_keys = rng.integers(-1, 2, (batch, 300 // stretch)).repeat(stretch, 1)
    options = {"q_segments": rng.integers(-1, 3, (batch, 40)), "k_segments": of_keys}
    check(run, q, k, 8, 4, causal, True, text_mask=mask, **options, **places)


def test_the_first_real_block_comes_first_and_later_keys_take_no_slot(run):
    q, k = tensors(100, 100)
    mask = np.arange(100) >= [[16], [27]]
    mask[:, 72:77] = False
    ids = check(run, q, k, count=3, causal=True, text_mask=mask)
    assert (ids[0, 16:, :, 0] == 2).all() and (ids[1, 27:, :, 0] == 3).all()
    assert (ids[:, 72:77] < 9).all() and (ids[1, :27] == -1).all()


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_the_cpu_names_bad_bounds(cpu, bounds):
    with pytest.raises(ValueError, match="cu_seqlens must"):
        chosen(cpu, *tensors(40, 40, batch=1), q_bounds=bounds, k_bounds=bounds)


@pytest.mark.parametrize("bounds", BAD_BOUNDS)
def test_on_a_gpu_bad_bounds_give_ids_of_keys_or_none(cuda, bounds):
    ids = chosen(cuda, *tensors(40, 40, batch=1), q_bounds=bounds, k_bounds=bounds)
    assert ids.min() >= -1 and ids.max() < 5
