"""Selections, and what they mean by dense arrays in float64."""

import numpy as np

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

SIZE = 8


def any_ids(*shape, seed=0, key_blocks=12):
    """Unordered, with repeats and with ids that name no block."""
    return np.random.default_rng(seed).integers(-1, key_blocks + 1, shape, np.int32)


def visible(ids, i, j, causal, per_query, heads=4):
    """[batch, heads, q_len, k_len], for positions `i` and `j` that may have a batch axis."""
    i, j = np.atleast_2d(i)[:, None, :, None], np.atleast_2d(j)[:, None, None, :]
    of_rows = ids if per_query else ids.repeat(SIZE, 1)[:, : i.shape[2]]
    of_rows = of_rows.repeat(heads // ids.shape[2], 2).transpose(3, 0, 2, 1)[..., None]
    return (of_rows == j // SIZE).any(0) & (i >= 0) & (j >= 0) & ((j <= i) | (not causal))


def top_ids(
    q, k, count, real=True, q_offset=0, k_offset=0, per_query=True, per_key_head=False, causal=True
):
    """The offsets are not negative."""
    q, k = oracle.float64(q), oracle.float64(k)
    i, j = q_offset + np.arange(q.shape[1]), k_offset + np.arange(k.shape[1])
    ids, rows = np.arange(j[-1] // SIZE + 1), np.arange(len(i)) // (1 if per_query else SIZE)
    in_row = rows == np.unique(rows)[:, None]
    in_block = (j // SIZE == ids[:, None]) & np.broadcast_to(real, k.shape[:2])[:, None]
    means = np.einsum("bnj,bjhd->bnhd", in_block / np.maximum(in_block.sum(2), 1)[..., None], k)
    scores = np.einsum("ri,bihd,bnhd->brhn", in_row, q, means.repeat(q.shape[2] // k.shape[2], 2))
    if per_key_head:
        scores = scores.reshape(*scores.shape[:2], k.shape[2], -1, len(ids)).sum(3)
    own = (in_row @ (i[:, None] // SIZE == ids))[:, None]
    allowed = (in_row @ (i[:, None] // SIZE >= ids))[:, None] | (not causal)
    allowed = allowed & in_block.any(2)[:, None, None]
    if causal and per_query:
        allowed &= (in_block @ (j[:, None] <= i)).swapaxes(1, 2)[:, :, None]
    scores = np.where(allowed, np.where((own | (ids == 0)) & causal, np.inf, scores), -np.inf)
    is_taken = ((-scores).argsort(kind="stable").argsort() < count) & allowed
    taken = np.full((*scores.shape[:3], len(ids) + count), 2**30)
    taken[..., : len(ids)] = np.where(is_taken, ids, 2**30)
    taken = np.sort(taken)[..., :count]
    return np.where(taken == 2**30, -1, taken)


def arrays(batch=2, length=60, seed=0):
    """q, k, v and d_out."""
    shapes = [(batch, length, *rest) for rest in ((4, 8), (2, 8), (2, 6), (4, 6))]
    return normal(seed, *shapes)


def choose_and_attend(q, k, v):
    return bs.attention(q, k, v, bs.top_blocks(q, k, SIZE, 4, causal=True, per_key_head=True))


def expected(q, k, v, d_out, per_query=True):
    """[out, dq, dk, dv] of `choose_and_attend`."""
    ids, at = top_ids(q, k, 4, per_query=per_query, per_key_head=True), np.arange(q.shape[1])
    return oracle.attention(q, k, v, d_out, visible(ids, at, at, True, per_query), 8**-0.5)[:4]


def in_pack(q, k, bounds):
    """Causal ids from each sequence's start, and the `visible` of the whole pack."""
    ids, seen = np.full((1, q.shape[1], 4, 4), -1), np.zeros((1, 4, q.shape[1], k.shape[1]), bool)
    for own in map(slice, bounds[:-1], bounds[1:]):
        ids[:, own], at = top_ids(q[:, own], k[:, own], 4), np.arange(own.stop - own.start)
        seen[..., own, own] = visible(ids[:, own], at, at, True, True)
    return ids, seen


def paged():
    """The arguments of `attend_in_pages`, and its result. Each query has its own ids."""
    q, k, v, d_out = arrays(length=48)
    table, lengths = np.int32([[4, 0, 2], [1, 5, 3]]), np.int32([48, 29])
    pools = [x.reshape(6, 16, 2, -1)[table.argsort(None)] for x in (k, v)]
    ids, i = any_ids(2, 3, 2, 3, key_blocks=6), lengths[:, None] - 3 + np.arange(3)
    seen = visible(ids, i, np.arange(48), True, True)
    want = oracle.attention(q[:, :3], k, v, d_out[:, :3], seen, 8**-0.5)[0]
    return [q[:, :3].copy(), *pools, ids, table, lengths], want


def attend_in_pages(q, k, v, ids, table, lengths):
    selection = bs.Selection(ids, SIZE, causal=True, per_query=True)
    return bs.attention(
        q, k, v, selection, page_table=table, k_lengths=lengths, q_offset=lengths - 3
    )
