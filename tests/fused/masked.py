"""Calls without a layout in each of the op's forms, which stored programs hold too."""

import numpy as np

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import normal

ARRAYS = normal(0, *[(1, 80, 2, 4)] * 4)  # q, k, v, d_out
MASK = np.random.default_rng(0).random((1, 1, 80, 80)) < 0.7
INTEGERS = np.int32([0, 30, 80]), np.int32([[0, 1, 2, 3, 4]]), np.int32([80])


def attend(q, k, v, mask, bounds):
    """In samples, and packed."""
    return bs.attention(q, k, v, mask=mask) + bs.attention(
        q, k, v, causal=True, mask=mask, cu_seqlens=bounds
    )


def attend_in_pages(q, k_pool, v_pool, table, lengths):
    places = {"page_table": table, "k_lengths": lengths, "q_offset": 0}
    return bs.attention(q, k_pool, v_pool, causal=True, **places)


def pools():
    return [x.reshape(5, 16, 2, 4) for x in ARRAYS[1:3]]


def expected():
    """[out, dq, dk, dv] of `attend`, and the result in pages."""
    is_second, causal = np.arange(80) >= 30, np.tri(80, dtype=bool)
    alone, packed, paged = (
        oracle.attention(*ARRAYS, visible, 0.5)[:4]
        for visible in (MASK, MASK & causal & (is_second[:, None] == is_second), causal)
    )
    return [*map(np.add, alone, packed)], paged[0]
