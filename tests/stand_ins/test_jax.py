"""The stand-in against JAX's own function."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blocksparse as bs
from tests.stand_ins.masks import ERRORS, assert_close, patchy

jax = pytest.importorskip("jax")

from blocksparse.jax import dot_product_attention as ours  # noqa: E402

stock = jax.nn.dot_product_attention


def normal(*shapes, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def sees_a_key(scores, mask, is_causal, local_window_size, key_value_seq_lengths, **_):
    """Bool [batch, q_len, heads, 1]. Where it is false, JAX gives the mean of the values."""
    i, j = np.indices(scores[2:])
    visible = (
        np.ones(scores, bool) & (True if mask is None else mask) & (j <= i if is_causal else True)
    )
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        visible &= (i - left <= j) & (j <= i + right)
    if key_value_seq_lengths is not None:
        visible &= j < key_value_seq_lengths[:, None, None, None]
    return visible.any(3, keepdims=True).swapaxes(1, 2)


def results(attend, floats, arrays):
    """The output and the gradients of `floats`, under jit, with `arrays` traced too."""

    def run(floats, arrays):
        out, pull_back = jax.vjp(lambda *x: attend(*x, **arrays), *floats)
        return [out, *pull_back(normal(out.shape, dtype="bfloat16", seed=9)[0].astype(out.dtype))]

    found = jax.jit(run)(floats, arrays)
    assert found[0].dtype == floats[0].dtype
    return [np.asarray(x, np.float64) for x in found]


@st.composite
def calls(draw):
    def some_of(shape):
        shape = [draw(st.sampled_from([size, size, 1])) for size in shape]
        return shape[draw(st.sampled_from([0, 0, 1, 2, 3])) :]

    def perhaps(strategy):
        return draw(strategy) if draw(st.integers(0, 2)) == 0 else None

    batch, kv_heads = draw(st.sampled_from([(), (1,), (3,)])), draw(st.sampled_from([1, 2, 4]))
    q_len, k_len = (draw(st.sampled_from([1, 17, 70, 130])) for _ in range(2))
    scores, seed = (*(batch or (1,)), 4, q_len, k_len), draw(st.integers(0, 99))
    shapes = [(*batch, q_len, 4, 8), *[(*batch, k_len, kv_heads, 8)] * 2]
    shapes += [some_of(scores)] * draw(st.booleans())

    def lengths(most):
        return st.lists(st.integers(0, most), min_size=scores[0], max_size=scores[0]).map(np.int32)

    arrays = {
        "mask": patchy(some_of(scores), seed) if draw(st.booleans()) else None,
        "query_seq_lengths": perhaps(lengths(q_len)),
        "key_value_seq_lengths": perhaps(lengths(k_len)),
    }
    reach = st.sampled_from([0, 5, 64, 500, -3])
    fixed = {
        "is_causal": draw(st.booleans()),
        "local_window_size": perhaps(reach | st.tuples(reach, reach)),
        "scale": perhaps(st.just(0.1)),
    }
    dtype = draw(st.sampled_from(["float32", "float32", "bfloat16", "float16"]))
    return normal(*shapes, dtype=dtype, seed=seed), scores, arrays, fixed


def compare(floats, scores, arrays, fixed, layout=None):
    mask = arrays["mask"]
    if layout is not None:
        mask = layout.to_mask()[:, : scores[2], : scores[3]] & (True if mask is None else mask)
    seen = sees_a_key(scores, **arrays | fixed | {"mask": mask})
    seen = seen.reshape(*floats[0].shape[:-1], 1)
    got = results(lambda *x, **y: ours(*x, **y, **fixed, layout=layout), floats, arrays)
    wide = [x.astype("float32") for x in floats]
    want = results(lambda *x, **y: stock(*x, **y, **fixed) * seen, wide, arrays | {"mask": mask})
    assert_close(got, want, ERRORS[floats[0].dtype.name])


@pytest.mark.slow
@settings(max_examples=30)
@given(calls())
def test_like_jax(call):
    compare(*call)


@pytest.mark.parametrize("window", [None, (40, 3)])
def test_with_a_layout(window):
    floats = normal((2, 70, 4, 8), *[(2, 90, 2, 8)] * 2, (4, 1, 90))
    arrays = {"mask": patchy((2, 1, 70, 90)), "key_value_seq_lengths": np.int32([50, 90])}
    layout = bs.patterns.strided(3).layout(70, 90, block_size=16)
    fixed = {"is_causal": window is None, "local_window_size": window}
    compare(floats, (2, 4, 70, 90), arrays, fixed, layout)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"local_window_size": (7, 0)}])
def test_decoding_with_a_square_layout_is_refused(options):
    with pytest.raises(ValueError, match=r"blocksparse\.attention with q_offset"):
        ours(X[:, -1:], X, X, **options, layout=bs.patterns.causal().layout(8))


def test_tolerance():
    q, k, v = normal(*[(1, 2048, 1, 32)] * 3)
    got, want = ours(8 * q, k, v, tolerance=0.1), ours(8 * q, k, v)
    assert 1e-3 < abs(got - want).max() <= 2 * 0.1 * abs(v).max()


def test_it_has_jaxs_arguments():
    own, theirs = (list(inspect.signature(x).parameters) for x in (ours, stock))
    assert own[: own.index("layout")] == theirs[: theirs.index("implementation")]


def test_mapped_over_further_axes():
    q, k, v = normal(*[(3, 2, 40, 2, 8)] * 3)
    mask = patchy((3, 40, 40)) | np.eye(40, dtype=bool)
    got, want = (jax.jit(jax.vmap(x))(q, k, v, None, mask) for x in (ours, stock))
    np.testing.assert_allclose(got, want, atol=2e-5)


X = np.ones((2, 6, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.ones((6, 6))}, TypeError, "mask must be bool"),
        ({"mask": np.ones((3, 6, 6), bool)}, ValueError, "mask must broadcast"),
        ({"bias": np.ones((1, 2, 4, 6, 6))}, ValueError, "at most 4 axes"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"query_seq_lengths .* \[2\]"),
        ({"key_value_seq_lengths": [1.0, 2.0]}, TypeError, "integer type"),
        ({"local_window_size": (1, 2, 3)}, ValueError, "left, right"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size"),
        ({"layout": "causal"}, TypeError, "must be a Layout"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        ours(X, X, X, **options)
