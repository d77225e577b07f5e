"""relative_bias and bias, and their gradients and that of alibi_slopes."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

from blocksparse import patterns as P
from tests.kernels.strategies import biased_cases
from tools.cases import oracle
from tools.cases.attention import EVERY_OPTION, AttentionCase, fused
from tools.cases.biases import BROADCASTS, Biases
from tools.cases.inputs import normal
from tools.cases.placements import Packed, Paged, Samples, Shifted

both_option_sets = pytest.mark.parametrize("options", [{}, EVERY_OPTION], ids=["plain", "options"])


@settings(max_examples=80)
@given(case=biased_cases())
def test_matches_dense_float64(run, case):
    case.check(run)


@pytest.mark.sanitized
@both_option_sets
@pytest.mark.parametrize(
    ("size", "reach", "dtype"),
    [(8, 20, "float32"), (16, 0, "float16"), (32, 200, "bfloat16"), (64, 3, "float32")],
)
def test_relative_bias(run, size, reach, dtype, options):
    biases = Biases(reach, shared_table=size == 32)
    AttentionCase(size, 90, 130, dtype=dtype, biases=biases, **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("q_offset", [None, "each"])
@pytest.mark.parametrize("broadcast", BROADCASTS, ids=str)
def test_every_broadcast_of_a_dense_bias(run, broadcast, q_offset):
    options = {"batch": 3, "spare_queries": 30, "q_offset": q_offset}
    AttentionCase(16, 75, 45, 8, 8, biases=Biases(broadcast=broadcast), **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("q_len", [2, 40])
@pytest.mark.parametrize(
    ("size", "dtype", "memory"),
    [(8, "bfloat16", "unaligned"), (32, "float16", "rows first"), (64, "float32", "repeated")],
)
def test_a_dense_bias_of_any_type_and_strides(run, size, dtype, memory, q_len):
    biases = Biases(9, broadcast=(), narrow=True, memory=memory)
    AttentionCase(size, q_len, 150, dtype=dtype, biases=biases, **EVERY_OPTION).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("q_len", [3, 50])
@pytest.mark.parametrize(
    ("kind", "broadcast"),
    [("shifted", (0,)), ("shifted", (2,)), ("packed", ()), ("packed", (1, 2)), ("paged", None)],
)
def test_sequences(run, kind, broadcast, q_len):
    placement = {
        "shifted": Shifted((-1, 37), (5, -20)),
        "packed": Packed((q_len, 0, 1, 2), (70, 4, 17, 0), padding=(2, 5)),
        "paged": Paged((100, 0, 30), missing=0.2),
    }[kind]
    options = EVERY_OPTION | {"placement": placement, "biases": Biases(25, broadcast=broadcast)}
    AttentionCase(16, q_len, 80, 8, 8, **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("shared", [False, True])
def test_decoding_against_a_long_cache(run, shared):
    options = {"kv_heads": 2, "shared": shared, "biases": Biases(100, broadcast=(0,))}
    AttentionCase(8, 2, 1300, 16, 16, placement=Shifted((700,), (0,)), **options).check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("broadcast", [(), (0, 1, 2)])
@pytest.mark.parametrize(
    ("batch", "q_len", "k_len", "placement"),
    [
        *((*sizes, Samples()) for sizes in [(0, 9, 9), (2, 0, 9), (2, 9, 0), (2, 0, 0)]),
        *((1, 0, 0, Packed(lengths, padding=(3, 3))) for lengths in [(), (0, 0)]),
    ],
)
def test_gradients_of_nothing_are_0(run, batch, q_len, k_len, placement, broadcast):
    options = {"alibi": True, "placement": placement, "biases": Biases(4, broadcast=broadcast)}
    AttentionCase(8, q_len, k_len, 8, 8, batch=batch, **options).check(run)


@pytest.mark.parametrize("alibi", [False, True])
def test_the_tables_op_without_a_relative_bias(run, alibi):
    AttentionCase(alibi=alibi, softcap=2.0, biases=Biases()).check(run)


def test_the_first_gradient_op_takes_biases_too(run):
    q, k, v, d_out, table, bias = normal(0, *[(1, 70, 2, 8)] * 4, (2, 11), (1, 2, 70, 70))
    options = {"relative_bias": table, "bias": bias, "softcap": 2.0}
    got = fused(run, P.causal().layout(70), q, k, v, d_out, **options)
    total = table[:, _lags(70).clip(-5, 5) + 5] + oracle.float64(bias)
    want = oracle.attention(q, k, v, d_out, np.tri(70, dtype=bool), 8**-0.5, 2.0, total)
    oracle.assert_close(got[2:5], want[1:4])


def _lags(length):
    return np.arange(length) - np.arange(length)[:, None]


@pytest.mark.parametrize("q_len", [2, 40])
def test_minus_infinity_hides_any_score_and_nan_shows(run, q_len):
    attend = partial(fused, run, P.full().layout(q_len, 50))
    q, k, v, bias, table = normal(0, (1, q_len, 1, 8), *[(1, 50, 1, 8)] * 2, (1, 1, 1, 50), (1, 1))
    bias[..., 7] = -np.inf
    want = oracle.attention(q, k, v, q, True, 8**-0.5, bias=bias)[0]
    k[0, 7] = np.nan
    oracle.assert_close(attend(q, k, v, bias=bias, relative_bias=table)[0], want)
    bias[..., 9] = np.nan
    assert np.isnan(attend(q, k, v, bias=bias)[0]).all()


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize("hiding", [-np.inf, np.finfo(np.float32).min])
def test_an_additive_mask_hides_nan_in_the_table(run, length, hiding):
    q, k, v = normal(0, *[(1, length, 1, 8)] * 3)
    visible = np.tri(length, dtype=bool)
    bias, table = np.float32(np.where(visible, 0, hiding))[None, None], np.float32([[0, 0, np.nan]])
    got = fused(run, P.full().layout(length), q, k, v, bias=bias, relative_bias=table)[0]
    oracle.assert_close(got, oracle.attention(q, k, v, q, visible, 8**-0.5)[0])


@pytest.mark.parametrize("length", [3, 70])
@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_a_huge_bias_on_whole_rows(run, softcap, length):
    """It leaves no bit of the scores, and the lse no longer tells how many they are."""
    q, k, v, d_out = normal(0, *[(1, length, 1, 8)] * 4)
    bias, visible = np.full((1, 1, length, length), -1e15, np.float32), np.tri(length, dtype=bool)
    options = {"bias": bias, "softcap": softcap, "learned": True}
    got = fused(run, P.causal().layout(length), q, k, v, d_out, **options)
    want = oracle.biased_attention(0 * q, k, v, d_out, visible, 1.0)
    oracle.assert_close([got[0], got[4], got[8]], [want[0], want[3], want[5]])


@pytest.mark.parametrize("broadcast", [(0, 1), (0, 1, 2)])
def test_gradients_repeat_bit_for_bit(run, broadcast):
    case = AttentionCase(16, 70, 90, biases=Biases(20, broadcast=broadcast), **EVERY_OPTION)
    oracle.assert_same_bits(case.check(run), case.check(run))


@pytest.mark.parametrize(
    ("threads", "q_len", "batch", "broadcast"),
    [(2, 400, 1, ()), (7, 400, 1, (1, 2)), (3, 49, 30, (0,)), (7, 49, 30, (0, 1, 2))],
)
def test_threads_that_share_a_table_or_a_bias(cpu, threads, q_len, batch, broadcast):
    options = {"batch": batch, "alibi": True, "biases": Biases(50, broadcast=broadcast)}
    case, run = AttentionCase(16, q_len, q_len, 64, 64, **options), partial(cpu, threads=threads)
    oracle.assert_same_bits(case.check(run), case.check(run))


def test_sums_of_millions_of_terms_keep_their_accuracy(cpu):
    """All weights are equal, and all terms have one sign."""
    length, reach, sample = 2**19, 2, np.zeros((1, 2**19, 1, 1), np.float32)
    keys, d_lse = sample[:, :7], np.ones((1, length, 1), np.float32)
    biases = {"relative_bias": (1, 2 * reach + 1), "alibi_slopes": 1, "bias": (1, 1, 1, 7)}
    options = {name: np.zeros(shape, np.float32) for name, shape in biases.items()}
    layout = P.full().layout(length, 7)
    got = fused(cpu, layout, sample, keys, keys, sample, d_lse, learned=True, **options)[6:]
    lags = (np.arange(7) - np.arange(length)[:, None]).ravel()
    counts = np.bincount(lags.clip(-reach, reach) + reach)
    for one, want in zip(got, [counts, [-abs(lags).sum()], np.full(7, length)], strict=True):
        np.testing.assert_allclose(7 * one.ravel(), want, 2e-5)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "error"),
    [
        *(("relative_bias", x, "float32", ValueError) for x in [(2, 4), (2, 0), (3, 5), (5,)]),
        *(("bias", x, "float32", ValueError) for x in [(3, 1, 1, 9), (1, 3, 1, 9), (1, 1, 2, 9)]),
        *(("bias", x, "float32", ValueError) for x in [(1, 1, 1, 1), (1, 1, 9, 8), (9, 9)]),
        ("relative_bias", (2, 5), "float16", TypeError),
        ("bias", (1, 1, 9, 9), "bfloat16", TypeError),
        ("bias", (1, 1, 9, 9), "bool", TypeError),
    ],
)
def test_bad_shapes_and_types_are_refused(run, name, shape, dtype, error):
    inputs = normal(0, *[(2, 9, 2, 8)] * 3, dtype="float16")
    with pytest.raises(error, match=name):
        fused(run, P.causal().layout(9), *inputs, **{name: np.zeros(shape, dtype)})
