"""The attributes and the NumPy references of BlocksparseTransformer."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import blocksparse as bs
from tools.cases import oracle
from tools.cases.inputs import BLOCK_SIZES, normal, random_mask


def test_a_small_layout_by_hand():
    bst = bs.BlocksparseTransformer([[[1, 0, 1], [0, 1, 1]], [[0, 0, 0], [1, 0, 0]]], 8)
    spare = [[-1, -1]] * 3
    assert bst.nt_lut.tolist() == [[[0, 0], [0, 2], [1, 1], [1, 2]], [[1, 0], *spare]]
    assert bst.nn_lut[0].tolist() == [[2, 2], [4, 2], [0, 0], [1, 2], [2, 1], [3, 2]]
    assert bst.nn_lut[1].tolist() == [[2, 0], [2, 1], [0, 0], *spare]
    assert bst.tn_lut[0].tolist() == [[3, 1], [4, 1], [5, 2], [0, 0], [2, 1], [1, 0], [3, 1]]
    assert (bst.blocks, bst.nn_max, bst.tn_max, bst.heads, bst.lut_heads) == (4, 2, 2, 2, 2)
    assert (bst.ctx_blks_q, bst.ctx_blks_k, bst.blk_shape) == (2, 3, (8, 8))
    assert (bst.block_coord(3), bst.block_coord(0, head=1)) == ((1, 2), (1, 0))
    assert bst.softmax_mask is None and bst.softmax_mask_np is None
    assert bst.nt_lut.dtype == bst.nn_lut.dtype == bst.tn_lut.dtype == np.int32
    assert not bst.nt_lut.flags.writeable


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 9), st.integers(1, 9))
def test_lists_follow_the_blocks(seed, heads, q_blocks, k_blocks):
    blocks = np.random.default_rng(seed).random((heads, q_blocks, k_blocks)) < 0.4
    bst = pickle.loads(pickle.dumps(bs.BlocksparseTransformer(blocks)))
    for head in range(heads):
        live = [(q, k) for q in range(q_blocks) for k in range(k_blocks) if blocks[head, q, k]]
        assert bst.nt_list[head] == live
        for row in range(q_blocks):
            assert bst.nn_list[head][row] == [(n, k) for n, (q, k) in enumerate(live) if q == row]
        for col in range(k_blocks):
            assert bst.tn_list[head][col] == [(n, q) for n, (q, k) in enumerate(live) if k == col]


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_mask_words(size):
    calls = []

    def callback(shape, *place):
        calls.append(place)
        return np.tri(*shape) if place[2] else np.ones(shape)

    bst = bs.BlocksparseTransformer([[[1, 1]], [[0, 1]]], size, mask_callback=callback)
    assert calls == [(0, 0, 0, 0), (0, 0, 1, 1), (1, 0, 1, 0)]
    full, lower = [2**size - 1] * size, [2 ** (row + 1) - 1 for row in range(size)]
    assert bst.softmax_mask_np.tolist() == [[full, lower], [lower, [0] * size]]
    assert bst.softmax_mask_np.dtype == f"uint{size}"
    np.testing.assert_array_equal(bst.softmax_mask, bst.softmax_mask_np.transpose(0, 2, 1))


@pytest.mark.parametrize("lut_heads", [1, 2])
def test_numpy_references_give_attention(lut_heads):
    mask = random_mask(0, lut_heads, 37, 45, 8)
    bst = bs.BlocksparseTransformer(bs.Layout.from_mask(mask, 8), heads=2)
    inputs = normal(0, (3, 37, 2, 5), (3, 45, 2, 5), (3, 45, 2, 4), (3, 37, 2, 4))
    q, k, v, d_out = (x.reshape(3, x.shape[1], -1) for x in inputs)
    weights = bst.masked_softmax_test(bst.nt_test(q, k), 0.4, autoregress_at_key=11)
    d_scores = bst.masked_softmax_grad_test(bst.nt_test(d_out, v), weights, 0.4)
    got = [bst.nn_test(weights, v), bst.nn_test(d_scores, k)]
    got += [bst.tn_test(d_scores, q), bst.tn_test(weights, d_out)]
    i, j = np.indices((37, 45))
    want = oracle.attention(*inputs, mask & ((j < 11) | (j <= i)), 0.4)[:4]
    oracle.assert_close(got, [x.reshape(3, x.shape[1], -1) for x in want], 1e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"layout": [[1]]}, ValueError, "heads is required"),
        ({"layout": [[1]], "heads": 0}, ValueError, "heads must be from 1"),
        ({"layout": [[1]], "heads": 1.5}, TypeError, "heads must be a whole number"),
        ({"layout": np.ones((2, 1, 1)), "heads": 3}, ValueError, "heads=3 heads, got 2"),
        ({"layout": bs.Layout([[1]], 8), "block_size": 16}, ValueError, "block_size"),
        ({"layout": bs.Layout([[1]]), "mask_callback": print}, ValueError, "mask_callback"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        bs.BlocksparseTransformer(**arguments)
