"""The fused op's arguments, gradients and tracing. tests/kernels checks its numbers in depth."""

import numpy as np
import pytest
import tensorflow as tf

import blocksparse as bs
from blocksparse import patterns as P
from tests.backends.tensorflow.helpers import dense_attention, tensors, with_gradients
from tools.cases.attention import TOLERANCES
from tools.cases.inputs import TYPES
from tools.cases.oracle import assert_close

LAYOUT = P.window(20, 5).layout(60, block_size=16)
MASK = LAYOUT.to_mask()
SHAPES = (2, 60, 4, 8), (2, 60, 4, 8), (2, 60, 4, 6)


@pytest.mark.parametrize("dtype", TYPES)
def test_output_and_gradients(dtype):
    inputs = tensors(0, *SHAPES, dtype=dtype)
    got = with_gradients(lambda *x: bs.attention(*x, LAYOUT), *inputs)
    exact = [tf.cast(x, tf.float64) for x in inputs]
    want = with_gradients(lambda *x: dense_attention(*x, MASK, np.float64(8**-0.5)), *exact)
    assert_close(got, want, TOLERANCES[dtype])


@pytest.mark.parametrize("scale", [0.4, 0.0])
def test_the_gradient_of_the_scale(scale):
    inputs = tensors(0, *SHAPES)
    got = with_gradients(lambda s: bs.attention(*inputs, LAYOUT, scale=s), tf.constant(scale))
    assert_close(
        got, with_gradients(lambda s: dense_attention(*inputs, MASK, s), tf.constant(scale))
    )


def test_spellings_of_a_seed_and_of_segments():
    inputs, ids = tensors(0, *SHAPES), np.stack([np.arange(60) // 25, np.arange(60) // 7])
    seeded = [
        bs.attention(*inputs, LAYOUT, dropout=0.5, seed=s) for s in (3, [3, 0], tf.constant(3))
    ]
    assert_close(seeded, seeded[:1] * 3, 0)
    spellings = (
        ids,
        ids.tolist(),
        (ids.astype(np.uint64) + np.uint64(2**63),) * 2,
        list(tf.constant(ids)),
    )
    want = dense_attention(*inputs, MASK & (ids[:, None, :, None] == ids[:, None, None]), 8**-0.5)
    assert_close([bs.attention(*inputs, LAYOUT, segment_ids=x) for x in spellings], [want] * 4)


def test_the_method_takes_joined_heads():
    q, k, v = tensors(0, *SHAPES)
    bst = bs.BlocksparseTransformer(LAYOUT, heads=4)
    specs = [tf.TensorSpec([None] * 3)] * 3
    attend = tf.function(
        lambda *x: bst.attention(*x, scale=0.3, return_lse=True), input_signature=specs
    )
    joined = [tf.reshape(x, [2, 60, -1]) for x in (q, k, v)]
    out, lse = attend(*joined)
    assert_close(out, tf.reshape(dense_attention(q, k, v, MASK, 0.3), [2, 60, 24]))
    assert_close(bs.merge([(out, lse), (3 * out, lse)]), [2 * out, lse + np.log(2)])
    assert lse.shape == (2, 60, 4) and attend(*(x[:0] for x in joined))[0].shape == (0, 60, 24)
    with pytest.raises(ValueError, match="v must be a multiple of the 4 heads"):
        bst.attention(*joined[:2], joined[2][..., 1:])


def test_merge_with_queries_that_see_nothing():
    first, second = P.sinks(20) & ~P.global_tokens(2), P.causal() & ~P.sinks(20)
    whole = (first | second).layout(60).to_mask()

    def merged(q, k, v):
        parts = [
            bs.attention(q, k, v, p.layout(60, block_size=8), return_lse=True)
            for p in (first, second)
        ]
        out, lse = bs.merge(parts)
        assert (lse[:, :2] == -np.inf).numpy().all()
        return out + tf.where(lse > -np.inf, lse, 0)[..., None]

    def dense(q, k, v):
        scores = tf.where(whole, tf.einsum("bihd,bjhd->bhij", q, k) * 8**-0.5, -1e30)
        lse = tf.transpose(tf.reduce_logsumexp(scores, 3) * whole.any(axis=2), [0, 2, 1])
        return tf.cast(dense_attention(q, k, v, whole, 8**-0.5), tf.float32) + lse[..., None]

    inputs = tensors(0, *SHAPES)
    assert_close(with_gradients(merged, *inputs), with_gradients(dense, *inputs))
    with pytest.raises(ValueError, match="pairs"):
        bs.merge([inputs[0]])
    with pytest.raises(ValueError, match="lse without"):
        bs.merge([(inputs[0], inputs[0])])


def test_a_second_derivative_points_to_the_chain():
    q, k, v = tensors(0, *SHAPES)
    traced = tf.function(lambda q: bs.attention(q, k, v, LAYOUT))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(q)
        out = traced(q)
    assert np.isfinite(tape.gradient(out, q)).all()  # a persistent tape alone asks for none
    with tf.GradientTape() as outer:
        outer.watch(q)
        gradient = with_gradients(lambda q: bs.attention(q, k, v, LAYOUT), q)[1]
    with pytest.raises(NotImplementedError, match="three-op chain"):
        outer.gradient(gradient, q)


def test_swapped_axes_get_a_warning():
    x = tf.zeros([1, 4, 300, 8])
    with pytest.warns(UserWarning, match="axis order") as caught:
        bs.attention(x, x, x, LAYOUT)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layout": P.causal()}, TypeError, "layout must be a Layout"),
        ({"layout": P.per_head(P.full(), P.full()).layout(60)}, ValueError, "1 head or the 4"),
        ({"layout": P.full().layout(59, 60)}, ValueError, "q may be at most"),
        ({"q": tf.zeros([2, 1, 4, 8])}, ValueError, "q_offset is required"),
        ({"q": tf.zeros([2, 60, 32])}, ValueError, "q must have 4 dimensions"),
        ({"q": tf.zeros([2, 60, 6, 8])}, ValueError, "must divide"),
        ({"k": tf.zeros([2, 60, 4, 7])}, ValueError, "k must have shape"),
        ({"v": tf.zeros([2, 60, 4, 6], tf.float16)}, TypeError, "v must be float32 like q"),
        ({"q_offset": 1}, ValueError, "q_offset must be from 0 to 0"),
        ({"q_offset": [0, 0, 0]}, ValueError, "q_offset must be a scalar or"),
        ({"q_offset": 0.0}, TypeError, "q_offset"),
        ({"segment_ids": np.zeros((2, 59), int)}, ValueError, "segment_ids must have shape"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"dropout": 0.1}, ValueError, "needs a seed"),
        ({"dropout": 1 - 1e-12, "seed": 0}, ValueError, "below 1"),
        ({"dropout": 0.1, "seed": [1, 2, 3]}, ValueError, "seed must be"),
        ({"alibi_slopes": [1.0]}, ValueError, "alibi_slopes must have shape"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = dict(zip("qkv", tensors(0, *SHAPES), strict=True), layout=LAYOUT)
    with pytest.raises(error, match=message):
        bs.attention(**arguments | change)
