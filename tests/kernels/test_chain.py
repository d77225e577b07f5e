from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import blocksparse as bs
from tests.kernels.strategies import chain_cases
from tools.cases.chain import ChainCase, RawOps
from tools.cases.inputs import BLOCK_SIZES, TYPES, normal, random_mask
from tools.cases.oracle import assert_close, assert_same_bits, float64

ONE = np.float32(1)


@settings(max_examples=120)
@given(case=chain_cases())
def test_attention_matches_dense_float64(run, case):
    case.check(run)


@pytest.mark.sanitized
@pytest.mark.parametrize("packed", TYPES)
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("size", "d"), [(8, 72), (16, 21), (32, 136), (64, 64)])
def test_every_pair_of_types(run, size, d, dtype, packed):
    ChainCase(size, 75, 200, d, d, dtype, packed, key_mask=True).check(run)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("d", [40, 128, 200])
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_the_default_types_for_16_bits(run, size, d, dtype):
    ChainCase(size, 75, 141, d, d, dtype, "bfloat16", heads=1).check(run)


@pytest.mark.parametrize(
    ("size", "q_len", "k_len", "d"),
    [(8, 9, 2500, 8), (16, 1300, 20, 64), (32, 40, 900, 128), (64, 64, 500, 136)],
)
def test_rows_and_columns_of_many_steps(run, size, q_len, k_len, d):
    ChainCase(size, q_len, k_len, d, d, "bfloat16", "bfloat16", heads=1, density=0.9).check(run)


@pytest.mark.parametrize("size", BLOCK_SIZES)
@pytest.mark.parametrize("d", [1, 40, 64, 256])
def test_float32_accuracy(run, size, d):
    ChainCase(size, 3 * size + 5, 4 * size - 1, d, d).check(run)


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_nan_past_the_lengths_and_in_spare_slots_is_ignored(run, size):
    length = 2 * size + 3
    mask = np.stack([np.ones((length, length), bool), np.eye(length, dtype=bool)])
    ops = RawOps(run, bs.Layout.from_mask(mask, size), 2)
    ones = np.ones((1, length, 2), np.float32)
    inside = ops.NT(a=ones, b=ones, dtype="float32") == 1
    assert inside.sum() == length**2 + 2 * size**2 + 9
    (x,) = normal(0, inside.shape)
    for op in (
        lambda x: ops.NN(a=x, b=ones),
        lambda x: ops.TN(a=x, b=ones),
        lambda x: ops.Softmax(x=x, scale=ONE, dtype="float32"),
        lambda x: ops.SoftmaxGrad(dy=x, y=inside * ONE, scale=ONE, dtype="float32"),
    ):
        assert_close(op(np.where(inside, x, np.nan)), op(x * inside), 0)


@pytest.mark.parametrize("dtype", TYPES)
def test_softmax_of_special_values(run, dtype):
    ops = RawOps(run, bs.Layout.from_mask(np.arange(8) < np.full((8, 1), 2), 8), 1)
    x = np.full((1, 1, 1, 8, 8), np.nan, dtype)
    x[0, 0, 0, :5, :2] = [[0, 0], [np.nan, 0], [np.inf, 0], [-np.inf, 0], [60000, -60000]]
    y = float64(ops.Softmax(x=x, scale=ONE, dtype=dtype, **ops.masks))[0, 0, 0]
    assert not y[:, 2:].any()
    np.testing.assert_array_equal(y[:5, 0], [0.5, np.nan, np.nan, 0, 1])


@pytest.mark.parametrize("size", [8, 64])
def test_softmax_of_rows_of_very_different_lengths(run, size):
    lengths = np.array([8448, 64, 0, 320, 576, 128])
    live = np.arange(8448 // size) < lengths[:, None] // size
    ops, (x,) = RawOps(run, bs.Layout(live, size), 1), normal(0, (1, 1, live.sum(), size, size))
    rows = np.split(np.exp(float64(x)), live.sum(axis=1).cumsum()[:-1], axis=2)
    want = np.concatenate([row / row.sum(axis=(2, 4), keepdims=True) for row in rows], axis=2)
    assert_close(ops.Softmax(x=x, scale=ONE, dtype="float32"), want, 1e-6)


@pytest.mark.parametrize("scale", [0.0, -2.0])
def test_softmax_takes_any_scale(run, scale):
    ops = RawOps(run, bs.Layout.from_mask(np.tri(16), 16), 1)
    (x,) = normal(0, (1, 1, 1, 16, 16))
    want = np.exp(scale * float64(x)) * np.tri(16)
    got = ops.Softmax(x=x, scale=np.float32(scale), dtype="float32", **ops.masks)
    assert_close(got, want / want.sum(axis=4, keepdims=True), 1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_values_convert_exactly_and_round_to_even(run, dtype):
    patterns = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        exact = patterns.astype(np.float32)
        keep = ~(np.abs(exact) < 2.0**-126) | (exact == 0)  # processors may flush the rest
    patterns, exact = patterns[keep], exact[keep]

    def times_one(x, to):
        ops = RawOps(run, bs.Layout.from_mask(np.ones((len(x), 1)), 8), 1)
        product = ops.NT(a=x[None, :, None], b=np.ones((1, 1, 1), x.dtype), dtype=to)
        return product[0, 0, :, :, 0].ravel()[: len(x)].astype(np.float32)

    np.testing.assert_array_equal(times_one(patterns, "float32"), exact)
    steps = np.sort(exact[np.isfinite(exact) & (exact > 0)])
    halfway = steps[:-1] + np.diff(steps) / 2
    near = np.diff(steps) / 8
    x = np.concatenate([halfway, near - halfway, halfway + near, [65520, np.nan]], dtype=np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(times_one(x, dtype), x.astype(dtype).astype(np.float32))


def test_a_row_of_a_million_keys_keeps_its_accuracy(cpu):
    ops = RawOps(cpu, bs.Layout(np.ones((1, 2**17)), 8), 1)
    (x,) = normal(0, (1, 1, 2**17, 8, 8))
    weights = ops.Softmax(x=x, scale=np.float32(0.01), dtype="float32")
    assert_close(float64(weights).sum(axis=(2, 4)), np.ones((1, 1, 8)), 1e-6)
    assert_close(ops.NN(a=weights, b=np.ones((1, 2**20, 1), np.float32)), np.ones((1, 8, 1)))


@pytest.mark.parametrize("size", [8, 64])
def test_heads_too_large_for_the_tile_cache(cpu, size):
    ChainCase(size, 3 * size, 5 * size, d=400_000 // size, dv=400_000 // size, heads=1).check(cpu)


def test_bits_do_not_depend_on_the_threads(cpu):
    case = ChainCase(16, 700, 600, 64, 64, heads=3)
    assert_same_bits(case.check(partial(cpu, threads=5)), case.check(partial(cpu, threads=1)))


@pytest.mark.parametrize("table", ["nt_lut", "nn_lut", "tn_lut", "mask_ids"])
def test_a_damaged_table_is_refused(cpu, table):
    ops = RawOps(cpu, bs.Layout.from_mask(random_mask(0, 1, 32, 32, 8), 8), 1)
    (dense,) = normal(0, (1, 32, 4))
    packed = ops.NT(a=dense, b=dense, dtype="float32")
    call = {
        "nt_lut": partial(ops.NT, a=dense, b=dense, dtype="float32"),
        "nn_lut": partial(ops.NN, a=packed, b=dense),
        "tn_lut": partial(ops.TN, a=packed, b=dense),
        "mask_ids": partial(ops.Softmax, x=packed, scale=ONE, dtype="float32", **ops.masks),
    }[table]
    sound = (ops.tables | ops.masks)[table]
    for at in np.ndindex(sound.shape):
        damaged = sound.copy()
        damaged[at] = 2**31
        with pytest.raises(ValueError, match=table):
            call(**{table: damaged})


def test_tf32_accuracy(cuda):
    ChainCase(32, 96, 128, 64, 64).check(partial(cuda, allow_tf32=True), 2e-3)


def test_float32_stays_accurate_over_a_long_row(cuda):
    ops = RawOps(cuda, bs.Layout(np.ones((1, 2**12)), 8), 1)
    weights = np.full((1, 1, 2**12, 8, 8), 1 / 3, np.float32)
    (v,) = normal(0, (1, 2**15, 8))
    assert_close(ops.NN(a=weights, b=v + 1), np.tile(float64(v + 1).sum(1) / 3, (1, 8, 1)), 5e-6)


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_gpu_skips_a_damaged_entry(cuda, dtype):
    ops = RawOps(cuda, bs.Layout(np.ones((2, 3)), 16), 1)
    q, k = np.ones((1, 32, 8), dtype), np.ones((1, 48, 8), dtype)
    packed = np.ones((1, 1, 6, 16, 16), dtype)
    for word in (0, 1):
        for bad in (6, 2**31, 2**32 - 1):
            rows, columns = ops.tables["nn_lut"].copy(), ops.tables["tn_lut"].copy()
            rows[0, 2, word] = columns[0, 3, word] = bad  # the entries of block 0
            assert float64(ops.NN(a=packed, b=k, nn_lut=rows))[0, ::16, 0].tolist() == [32, 48]
            assert float64(ops.TN(a=packed, b=q, tn_lut=columns))[0, ::16, 0].tolist() == [
                16,
                32,
                32,
            ]
            assert (ops.NT(a=q, b=k, nn_lut=rows, dtype=dtype)[0, 0, 1:] == 8).all()
            weights = ops.Softmax(x=packed, scale=ONE, nn_lut=rows, dtype=dtype)
            assert (weights[0, 0, 1:3] == 1 / 32).all()
            rows[0, 0, word] = bad + 1 if bad == 6 else bad  # and now the span of row 0
            assert float64(ops.NN(a=packed, b=k, nn_lut=rows))[0, ::16, 0].tolist() == [0, 48]


def test_a_damaged_last_row_leaves_the_others_alone(cuda):
    ops = RawOps(cuda, bs.Layout(np.ones((2, 1)), 8), 1)
    rows = ops.tables["nn_lut"].copy()
    rows[0, 1] = 0
    q, k = np.ones((1, 16, 4), np.float32), np.ones((1, 8, 4), np.float32)
    assert (ops.NT(a=q, b=k, nn_lut=rows, dtype="float32")[0, 0, 0] == 4).all()
