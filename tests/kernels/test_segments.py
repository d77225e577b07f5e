"""Tiles skip the blocks of other documents, wherever the ids put those."""

import numpy as np
import pytest

from blocksparse import patterns as P
from tools.cases import oracle
from tools.cases.attention import fused
from tools.cases.inputs import normal

LENGTHS = [70, 1, 121, 64, 130, 34]
LENGTH = sum(LENGTHS)
IDS = {
    "ascending": [0, 1, 2, 3, 4, 5],
    "padded with 0": [1, 2, 3, 4, 5, 0],
    "shuffled": [9, -4, 2**40, 3, -(2**63), 7],
    "recurring": [1, 2, 3, 1, 2, 3],
    "one document": [5] * 6,
}


@pytest.mark.sanitized
@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("name", IDS)
def test_each_sample_has_its_own_documents(cpu, name, size):
    ids = np.repeat(IDS[name], LENGTHS)
    ids = np.stack([ids, ids[::-1]])
    inputs = normal(0, *[(2, LENGTH, 1, 16)] * 4)
    real = np.ones((2, LENGTH), bool)
    real[0, 60:135] = False
    layout = P.full().layout(LENGTH, block_size=size)
    options = {"q_segments": ids, "k_segments": ids, "key_mask": real}
    out, _, *gradients, _ = fused(cpu, layout, *inputs, **options)
    visible = (ids[:, :, None] == ids[:, None]) & real[:, None]
    oracle.assert_close([out, *gradients], oracle.attention(*inputs, visible[:, None], 0.25)[:4])


@pytest.mark.parametrize("size", [16, 64])
def test_queries_at_an_offset_and_one_whose_id_no_key_has(cpu, size):
    k_ids, first = np.repeat(IDS["ascending"], LENGTHS)[None], 203
    q_ids = k_ids[:, first:].copy()
    q_ids[0, 100] = 77  # in a block whose other queries and keys all share one id
    q, d_out, k, v = normal(0, *[(1, n, 1, 16) for n in [LENGTH - first] * 2 + [LENGTH] * 2])
    layout = P.causal().layout(LENGTH, block_size=size)
    options = {"q_segments": q_ids, "k_segments": k_ids, "q_offset": [first]}
    out, _, *gradients, _ = fused(cpu, layout, q, k, v, d_out, **options)
    visible = (k_ids == q_ids.T) & np.tri(LENGTH, dtype=bool)[first:]
    oracle.assert_close([out, *gradients], oracle.attention(q, k, v, d_out, visible, 0.25)[:4])
