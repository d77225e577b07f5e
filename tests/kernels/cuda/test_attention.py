"""What only the emulator can tell about the fused kernels. tests/kernels checks their numbers."""

from functools import partial

import numpy as np
import pytest

import blocksparse as bs
from blocksparse import patterns as P
from blocksparse._fused.tables import attention_inputs
from blocksparse._measure.kernel_calls import attention_calls
from tools import emulator
from tools.cases.attention import EVERY_OPTION, AttentionCase, Selected, fused
from tools.cases.biases import Biases
from tools.cases.inputs import BLOCK_SIZES, TYPES, normal
from tools.cases.oracle import assert_close, assert_same_bits, attention
from tools.cases.selection import SelectionCase
from tools.emulator.counts import KINDS, forward_counts, per_query_counts
from tools.harness.workloads import standard

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("size", "d", "q_len"), [(8, 64, 90), (16, 130, 70), (32, 128, 2), (64, 24, 150)]
)
@pytest.mark.parametrize("kind", KINDS)
def test_bits_do_not_depend_on_the_schedule(size, d, q_len, dtype, kind):
    case = AttentionCase(
        size, q_len, 600 if q_len == 2 else 200, d, d, dtype, **EVERY_OPTION | {"batch": 1}
    )
    run = partial(emulator.run, compute_capability=KINDS[kind])
    assert_same_bits(case.check(run), case.check(partial(run, reversed=True)))


@pytest.mark.parametrize(
    "case",
    [
        AttentionCase(16, 90, 70, batch=2, alibi=True, biases=Biases(20, broadcast=(0, 1))),
        AttentionCase(16, 90, 70, batch=2, biases=Biases(broadcast=(0, 1, 2))),
        SelectionCase(8, 90, 200, causal=True, count=9),
        SelectionCase(16, 90, 200, causal=True, per_query=True),
    ],
)
def test_sums_and_tables_that_many_threads_write_do_not_depend_on_the_schedule(case):
    assert_same_bits(case.check(emulator.run), case.check(partial(emulator.run, reversed=True)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("d", [64, 96, 128])
@pytest.mark.parametrize("size", BLOCK_SIZES)
@pytest.mark.parametrize("kind", KINDS)
def test_memory_accesses(size, d, dtype, kind):
    layout = (P.causal() & (P.window(70, 0) | P.random_blocks(2, size))).layout(
        250, block_size=size
    )
    for call in attention_calls(layout, 1, 1, 1, d, dtype).values():
        counters = emulator.count(*call[:3], compute_capability=KINDS[kind])
        assert counters.bank_conflicts == 0 and counters.most_shared_bytes <= 99 << 10
        narrow = {name for name, count in counters.narrow_accesses.items() if count}
        assert narrow <= {"lse", "d_lse", "d_scale", "workspace"}  # one number for each query


@pytest.mark.parametrize("name", ["fixed", "window", "bigbird", "causal", "random16", "random8"])
@pytest.mark.parametrize("kind", KINDS)
def test_matrix_instructions_follow_the_live_blocks(name, kind):
    work = forward_counts(standard()[name], 64, kind)["matrix work / live work"]
    assert 1 <= work <= (2.25 if name == "random8" else 1.25)


def count(layout, *inputs, **options):
    emulator.controls().take_counters()
    fused(emulator.run, layout, *inputs, **options)
    return emulator.controls().take_counters()


@pytest.mark.parametrize("size", [16, 64])
def test_the_heads_of_a_key_head_fill_the_tile_of_a_query_with_its_own_ids(size):
    assert 1 <= per_query_counts(size, tokens=8 * size, blocks=6)["forward"] <= 1.25


def test_a_selection_past_one_window_of_its_bitmap():
    k_len = 600_000
    q, k, v = normal(0, (1, 20, 1, 8), *[(1, k_len, 1, 8)] * 2)
    blocks = np.array([74_999, 3, 65_536, 65_535])
    keys = (8 * blocks[:, None] + np.arange(8)).ravel()
    chosen = Selected(np.tile(blocks, (1, 3, 1, 1)), 8, False, False)
    want = attention(q, k[:, keys], v[:, keys], q, True, 8**-0.5)[0]
    assert_close(fused(emulator.run, chosen, q, k, v)[0], want)


def test_float16_gradients_stay_finite_under_a_huge_bias_and_a_scaled_loss():
    q, k, v, d_out = normal(0, *[(1, 40, 1, 8)] * 4, dtype="float16")
    bias = np.full((1, 1, 1, 40), -1e15, np.float32)
    dq = fused(emulator.run, P.full().layout(40), q, k, v, 256 * d_out, bias=bias)[2]
    assert np.isfinite(dq).all() and dq.any()


def test_decoding_reads_a_key_once_and_fills_the_chip():
    q, k, v = normal(0, (1, 1, 16, 64), *[(1, 8192, 2, 64)] * 2, dtype="bfloat16")
    counters = count(P.causal().layout(8192), q, k, v, q_offset=[8191])
    assert counters.global_bytes["k"] == k.nbytes and counters.thread_blocks >= 64


def test_tiles_that_segments_or_padding_hide_cost_no_product():
    layout, inputs = P.full().layout(256), normal(0, *[(1, 256, 1, 64)] * 3, dtype="float16")
    ids, whole = np.arange(256)[None] // 64, count(layout, *inputs).matrix_flops
    assert count(layout, *inputs, q_segments=ids, k_segments=ids).matrix_flops == whole / 4
    assert count(layout, *inputs, key_mask=ids == 1).matrix_flops == whole / 4


def test_keys_in_no_segment_of_the_group_are_not_read():
    layout, inputs = P.full().layout(256), normal(0, *[(1, 256, 1, 64)] * 3, dtype="float16")
    ids = np.arange(256)[None] // 64
    counters = count(layout, *inputs, q_segments=ids, k_segments=ids)
    assert counters.global_bytes["k"] == inputs[1].nbytes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_group_without_steps_waits_for_its_copies(dtype):
    """Its results go through the shared memory that those copies fill."""
    layout = bs.Layout([[1, 0], [0, 0]], 64)
    out, _, *gradients, _ = fused(
        emulator.run, layout, *normal(0, *[(1, 128, 1, 64)] * 4, dtype=dtype)
    )
    assert all(x[:, :64].any() and not x[:, 64:].any() for x in (out, *gradients))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_off_a_16_byte_boundary(dtype):
    AttentionCase(d=64, dv=64, dtype=dtype).check(emulator.run_misaligned)


def test_like_rows_share_a_thread_block_and_long_ones_start_first():
    groups = attention_inputs(P.strided(128).layout(1024, block_size=32))["row_groups"][0, :16]
    assert (groups[:, 2] % 4 == groups[:, 3] % 4).all()
    groups = attention_inputs(P.causal().layout(256, block_size=32))["row_groups"][0, :4]
    assert groups[:, 2:].tolist() == [[6, 7], [4, 5], [2, 3], [0, 1]]


@pytest.mark.parametrize("q_len", [1, 40])
def test_an_offset_outside_the_layout_gives_nan(q_len):
    q, k, v, d_out = normal(0, (2, q_len, 1, 8), *[(2, 600, 1, 8)] * 2, (2, q_len, 1, 8))
    for result in fused(emulator.run, P.full().layout(600), q, k, v, d_out, q_offset=[3, 600]):
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()
