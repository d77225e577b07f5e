"""What only the emulator can tell about `top_blocks`. tests/kernels checks its ids."""

from functools import partial

import numpy as np
import pytest

from tests.kernels import test_top_blocks_documents as documents
from tests.kernels.test_top_blocks import Choice, tensors
from tools import emulator

pytestmark = pytest.mark.slow


def counted(choice, q, k, **settings):
    emulator.controls().take_counters()
    ids = choice.ids(partial(emulator.run, **settings), q, k)
    return ids, emulator.controls().take_counters()


@pytest.mark.parametrize(("q_len", "blocks", "d"), [(200, 70, 64), (20, 300, 24), (1, 1100, 128)])
def test_schedule_and_memory_accesses(q_len, blocks, d):
    q, k = tensors(q_len, 8 * blocks, d, batch=1, dtype="bfloat16")
    choice = Choice(count=9, causal=True, per_query=True, q_offset=[8 * blocks - q_len])
    want = choice.check(emulator.run, q, k)
    for settings in {"reversed": True}, {"multiprocessors": 1}:
        ids, counters = counted(choice, q, k, **settings)
        np.testing.assert_array_equal(ids, want)
        assert counters.bank_conflicts == 0
        assert counters.narrow_accesses["q"] == counters.narrow_accesses["k"] == 0


def test_a_small_chip_ranks_in_more_rounds():
    q, k = tensors(300, 8 * 900, heads=1, batch=1)
    choice = Choice(count=5, causal=True, per_query=True, q_offset=[6000])
    (want, large), (ids, small) = (counted(choice, q, k, multiprocessors=n) for n in (132, 1))
    np.testing.assert_array_equal(ids, want)
    assert (large.launches, small.launches) == (3, 5)


@pytest.mark.parametrize("causal", [False, True])
def test_a_small_chip_takes_a_pack_in_rounds_of_many_rows(causal):
    q, k = tensors(700, 3300, heads=1, batch=1)
    places = {"q_bounds": [0, 9, 330, 331, 690], "k_bounds": [0, 70, 1500, 1503, 3300]}
    places |= {"q_offset": [61, 1100, 2, 1400], "q_segments": documents.segments(100, 600)}
    run = partial(emulator.run, multiprocessors=1, reversed=True)
    documents.check(run, q, k, causal=causal, k_segments=documents.segments(777, 2523), **places)


def test_decoding_spreads_a_row_over_thread_blocks():
    """Each thread block that scores a part of a row reads its query."""
    q, k = tensors(1, 8 * 4096, heads=4, batch=1)
    _, counters = counted(Choice(count=16), q, k)
    assert counters.global_bytes["q"] >= 16 * q.nbytes and counters.global_bytes["k"] == k.nbytes


def test_many_rows_share_their_reads_of_the_means():
    rows, blocks, d = 128, 64, 64
    _, counters = counted(Choice(per_query=True), *tensors(rows, 8 * blocks, d, 1, batch=1))
    assert counters.global_bytes["workspace"] < rows * blocks * d * 4 / 5
