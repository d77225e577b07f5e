"""`tolerance`: exact attention over keys that hold enough of each query's weight."""

import ctypes
import mmap
from functools import partial

import numpy as np
import pytest

from blocksparse import _kernels
from blocksparse._backends import numpy as numpy_backend
from tools.cases import oracle, tolerance
from tools.cases.attention import Dense, fused
from tools.cases.inputs import normal
from tools.cases.selection import DenseCase

CAUSAL = Dense(causal=True)
CASES = tolerance.CASES | {f"decoding, {k}": x for k, x in tolerance.DECODING_CASES.items()}


def attend(run, q, k, v, layout=None, **options):
    return fused(run, layout or Dense(), q, k, v, tolerance=np.float32(0.1), **options)


def peaked(queries, keys, seed=0, batch=1):
    q, k, v = normal(seed, (batch, queries, 2, 32), *[(batch, keys, 1, 32)] * 2)
    return 4 * q, k, v


def left_out_by(call):
    before = _kernels.keys_left_out()
    call()
    return _kernels.keys_left_out() - before


@pytest.mark.parametrize("name", CASES)
def test_a_query_attends_exactly_to_enough_of_its_keys(cpu, name):
    assert tolerance.check(CASES[name], cpu) > 0.001


@pytest.mark.parametrize("queries", [130, 2])
@pytest.mark.parametrize("kind", tolerance.HOSTILE)
def test_the_bound_holds_on_hostile_inputs(cpu, kind, queries):
    for seed in range(tolerance.SEEDS):
        tolerance.check_hostile(cpu, kind, seed, queries)


def test_padding_leaves_the_other_runs_to_the_screen(cpu):
    real = (np.arange(900) > 100) & (np.arange(900) % 300 != 7)
    assert tolerance.check(DenseCase(64, 130, 900), cpu, key_mask=real[None]) > 0.01


@pytest.mark.parametrize("queries", [130, 1])
@pytest.mark.parametrize("hide", ["mask", "key_mask", "-inf", "-1e9"])
def test_hidden_keys_have_no_say(cpu, hide, queries):
    q, k, v = peaked(queries, 4400)
    shown = np.arange(4400) % 50 != 20
    options = {
        "mask": {"mask": np.tile(shown, (1, 1, queries, 1))},
        "key_mask": {"key_mask": shown[None]},
        "-inf": {"bias": np.where(shown, 0, -np.inf).astype("float32")[None, None, None]},
        "-1e9": {"bias": np.where(shown, 0, -1e9).astype("float32")[None, None, None]},
    }[hide]
    assert left_out_by(lambda: attend(cpu, q, k, v, **options)) > 0
    other = np.where(shown[:, None, None], k, 100 * k)
    oracle.assert_close(attend(cpu, q, other, v, **options), attend(cpu, q, k, v, **options))


@pytest.mark.parametrize("offset", [2**17, 2**20, 2**22])
def test_the_bound_holds_where_a_bias_cancels_alibi(cpu, offset):
    """The lse is too coarse here to tell, so this weighs the keys that are left out in float64."""
    q, k = normal(0, (1, 130, 1, 16), (1, 1024, 1, 16))
    q *= 4
    distances = offset + np.arange(130)[:, None] - np.arange(1024)
    options = {"bias": np.float32(32 * distances)[None, None], "alibi_slopes": np.float32([32])}
    marks = tolerance.marks(k.shape[:3], k.dtype)
    out, _ = attend(cpu, q, k, marks, q_offset=np.array([offset]), **options)
    weights = np.exp(oracle.float64(q[0, :, 0]) @ k[0, :, 0].T / 4)
    shares = (weights * (out[0, :, 0, ::-1] == 0)).sum(1) / weights.sum(1)
    assert shares.max() <= 0.1


@pytest.mark.parametrize(
    ("queries", "keys", "shown"), [(130, 1024, slice(64, None)), (2, 8192, slice(2000))]
)
def test_the_bias_of_another_query_has_no_say(cpu, queries, keys, shown):
    q, k, v = peaked(queries, keys)
    bias = np.full((1, 1, queries, keys), -np.inf, np.float32)
    bias[..., shown] = 0
    want = attend(cpu, q, k, v, bias=bias)
    bias[:, :, -1] = 0
    got = attend(cpu, q, k, v, bias=bias)
    oracle.assert_close([x[:, :-1] for x in got], [x[:, :-1] for x in want])


@pytest.mark.parametrize("hidden", [-1e4, -1e9, -np.inf])
@pytest.mark.parametrize(("queries", "keys"), [(130, 400), (130, 800), (1, 3700), (1, 4400)])
def test_padding_under_a_bias_has_no_say(cpu, queries, keys, hidden):
    q, k, v = peaked(queries, 48 + keys + 624)
    real = slice(48, 48 + keys)
    bias = np.full((1, 1, 1, k.shape[1]), hidden, np.float32)
    bias[..., real] = 0
    want = attend(cpu, q, k[:, real], v[:, real], bias=bias[..., real])
    oracle.assert_close(attend(cpu, q, k, v, bias=bias), want)


def test_decoding_keeps_the_bound_where_all_scores_are_as_low_as_masked_ones(cpu):
    q, k = np.zeros((1, 1, 1, 8), np.float32), np.zeros((1, 40000, 1, 8), np.float32)
    bias = np.full((1, 1, 1, 40000), -6934, np.float32)  # just under -10,000 bits
    bias[..., :4096] = -6931
    lse, exact = (
        fused(cpu, Dense(), q, k, k, bias=bias, tolerance=np.float32(t))[1] for t in (0.1, 0)
    )
    assert -np.expm1(lse - exact) <= 0.1


def test_a_prompt_may_be_cut_into_chunks(cpu):
    q, k, v = peaked(300, 1100)
    assert left_out_by(lambda: attend(cpu, q[:, :129], k, v)) > 0
    whole = attend(cpu, q, k, v, CAUSAL, q_offset=np.array([800]))
    for first, end in [(0, 129), (129, 300)]:
        chunk = q[:, first:end], k[:, : 800 + end], v[:, : 800 + end]
        got = attend(cpu, *chunk, CAUSAL, q_offset=np.array([800 + first]))
        oracle.assert_close(got, [x[:, first:end] for x in whole])


@pytest.mark.parametrize(("queries", "keys"), [(17, 4400), (128, 4400), (100, 900)])
def test_a_short_chunk_is_exact(cpu, queries, keys):
    inputs = peaked(queries, keys)
    oracle.assert_same_bits(attend(cpu, *inputs), fused(cpu, Dense(), *inputs))


@pytest.mark.parametrize("key_heads", [1, 2])
def test_in_decoding_a_nan_in_a_value_reaches_just_the_queries_that_keep_it(cpu, key_heads):
    q, k, v = normal(0, (1, 1, 2, 32), *[(1, 4400, key_heads, 32)] * 2)
    q *= 2.5
    want = attend(cpu, q, k, v)[0][:, :, 0]
    v[0, (k[0, :, 0] @ q[0, 0, 0]).argmin()] = np.nan
    for factor in (1, 0):  # with a query of 0, the other head keeps every key
        q[:, :, 1] *= factor
        out = attend(cpu, q, k, v)[0]
        oracle.assert_close(out[:, :, 0], want)
    assert np.isnan(out[:, :, 1]).all()


@pytest.mark.parametrize("length", [807, 816])
def test_later_tokens_have_no_say(cpu, length):
    mine, flat = peaked(900, 900), normal(1, *(x.shape for x in peaked(900, 900)))
    want = attend(cpu, *(x[:, :length] for x in mine), CAUSAL)
    for rest in (mine, flat):
        longer = [
            np.concatenate([x[:, :length], y[:, length:]], 1)
            for x, y in zip(mine, rest, strict=True)
        ]
        oracle.assert_close([x[:, :length] for x in attend(cpu, *longer, CAUSAL)], want)


def test_a_pack_of_prompts_and_decoding_steps_gives_each_its_own_results(cpu):
    sequences = [
        peaked(*x, seed=n)
        for n, x in enumerate([(130, 700), (40, 3000), (1, 4300), (12, 4100), (2, 500)])
    ]
    packed = [np.concatenate(x, axis=1) for x in zip(*sequences, strict=True)]
    q_bounds, k_bounds = (np.cumsum([0] + [x[n].shape[1] for x in sequences]) for n in (0, 1))
    out, _ = attend(cpu, *packed, q_bounds=q_bounds, k_bounds=k_bounds)
    for own, alone in zip(np.split(out, q_bounds[1:-1], axis=1), sequences, strict=True):
        oracle.assert_close(own, attend(cpu, *alone)[0])


@pytest.mark.parametrize(("queries", "batch"), [(200, 1), (2, 1), (16, 12)])
def test_threads_change_only_the_rounding(queries, batch):
    inputs = peaked(queries, 4200, batch=batch)
    runs = (partial(numpy_backend.run, threads=n) for n in (1, 3, 3))
    alone, together, again = (attend(run, *inputs) for run in runs)
    oracle.assert_close(together, alone)
    oracle.assert_same_bits(together, again)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("where", "queries"),
    [("q", 130), ("k", 130), ("v", 130), ("bias", 130), ("q", 1), ("k", 1), ("bias", 1)],
)
def test_what_is_not_finite_shows_as_in_exact_attention(cpu, where, queries, bad):
    inputs = dict(zip("qkv", peaked(queries, 4400), strict=True))
    inputs["q"][0, 0, 0, 5] = 1  # so that an infinite key has a score of +inf
    if where == "bias":
        inputs["bias"] = np.zeros((1, 1, 1, 4400), np.float32)
    inputs[where][{"q": (0, 0, 1, 5), "bias": (..., 700)}.get(where, (0, 700, 0, 5))] = bad
    want = np.isfinite(fused(cpu, Dense(), **inputs)[0])
    assert not want.all()
    np.testing.assert_array_equal(np.isfinite(attend(cpu, **inputs)[0]), want)


def test_the_unwritten_end_of_a_cache_may_hold_anything(cpu):
    q, k, v = peaked(130, 1000)
    call = partial(attend, cpu, q, layout=CAUSAL, q_offset=np.array([775]))
    want = call(k, v)
    k[:, 905:] = v[:, 905:] = np.nan
    oracle.assert_same_bits(call(k, v), want)


def test_decoding_reads_no_value_that_it_leaves_out(cpu):
    keys, size, kept = 4096, mmap.PAGESIZE // 64, slice(32, 48)  # 16 rows to a page
    memory = mmap.mmap(-1, keys * size * 4)
    v = np.frombuffer(memory, np.float32).reshape(1, keys, 1, size)
    q, k = np.ones((1, 1, 1, 8), np.float32), np.zeros((1, keys, 1, 8), np.float32)
    k[:, kept], v[:, kept] = 5, 3
    for unread in (v[:, : kept.start], v[:, kept.stop :]):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(unread.ctypes.data), unread.nbytes, 0) == 0
        )
    out, _ = attend(cpu, q, k, v)
    oracle.assert_close(out, np.full(out.shape, 3))


@pytest.mark.parametrize(("queries", "keys"), [(130, 700), (1, 4100)])
def test_the_keys_that_are_left_out_are_counted(cpu, queries, keys):
    q, k, _ = peaked(queries, keys)
    marks = tolerance.marks(k.shape[:3], k.dtype)
    unseen = (attend(cpu, q, k, marks)[0] == 0).sum()
    assert left_out_by(lambda: attend(cpu, q, k, marks)) == unseen > 0


def test_flat_and_short_rows_are_exact(cpu):
    flat = normal(0, *[(1, 900, 1, 64)] * 3)
    for inputs in (flat, peaked(200, 500)):
        oracle.assert_close(attend(cpu, *inputs), fused(cpu, Dense(), *inputs))


@pytest.mark.parametrize("bad", [-0.1, 1, np.nan])
def test_the_op_checks_the_tolerance(bad):
    with pytest.raises(ValueError, match="tolerance must be at least 0 and below 1"):
        fused(numpy_backend.run, Dense(), *peaked(20, 20), tolerance=np.float32(bad))


def test_the_gradient_ops_refuse_it():
    q, k, v = peaked(20, 20)
    with pytest.raises(ValueError, match="tolerance is forward only"):
        attend(numpy_backend.run, q, k, v, d_out=q)


def test_a_gpu_leaves_nothing_out(cuda):
    inputs = peaked(32, 300)
    oracle.assert_same_bits(attend(cuda, *inputs), fused(cuda, Dense(), *inputs))
