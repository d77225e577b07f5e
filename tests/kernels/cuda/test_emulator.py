"""The emulator finds the faults that it is there to find."""

import signal

import numpy as np
import pytest

from tools import emulator
from tools.harness.processes import python

pytestmark = pytest.mark.slow

RIGHT = np.arange(256).reshape(64, 4)[::-1].ravel().tolist()


def planted(fault, **settings):
    with emulator.configured(**settings):
        return emulator.controls().run_planted(fault)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_sound_kernel_passes(reverse):
    emulator.controls().take_counters()
    assert planted("none", reversed=reverse) == RIGHT
    counters = emulator.controls().take_counters()
    assert counters.global_bytes == {"input": 1024, "output": 1024}
    assert counters.bank_conflicts == sum(counters.narrow_accesses.values()) == 0


def test_a_missing_barrier_gives_nan_that_moves_with_the_schedule():
    forward, backward = (np.isnan(planted("missing barrier", reversed=r)) for r in (False, True))
    assert forward[:128].all() and backward[128:].all() and (forward != backward).all()


def test_an_unwritten_output_is_nan():
    assert np.isnan(planted("unwritten output")).nonzero()[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing wait", "used before the wait"),
        ("reuse before the wait", "used before the wait"),
        ("exit before the wait", "ends before the wait"),
        ("overrun", "global memory is overrun in thread 63"),
        ("shared overrun", "shared memory is overrun"),
        ("misaligned load", "misaligned"),
        ("written input", "the input input is written"),
        ("diverged lanes", r"lanes diverged, to .*planted.cu:\d+ and .*planted.cu:\d+"),
        ("exited lane", "lanes diverged, .* the exit"),
        ("exited warp", "warps diverged, .* the exit"),
    ],
)
def test_a_fault_is_named(fault, message):
    with pytest.raises(RuntimeError, match=message):
        planted(fault)
    assert planted("none") == RIGHT


def is_planted_product_right(fault):
    matrix = np.random.default_rng(0).integers(-8, 8, (64, 128))
    bits = matrix.astype(np.float32).view(np.uint32).ravel() >> 16
    got = emulator.controls().run_planted_product(bits.tolist(), fault)
    return np.array_equal(np.reshape(got, (64, 64)), matrix @ matrix.T)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing fence", "written without a fence"),
        ("fence before the copies arrive", "written without a fence"),
        ("missing fence for registers", "without a fence for its registers"),
        ("missing commit", "batch is not closed"),
        ("missing wait", "ends before the wait for a product"),
        ("sum changed before the wait", "a sum is changed before the wait"),
        ("tile changed before the wait", "written before the wait for a product"),
        ("wrong swizzle", "another swizzle"),
        ("idle warp", "make different products"),
    ],
)
def test_a_fault_of_a_warp_group_is_named(fault, message):
    with pytest.raises(RuntimeError, match=message):
        is_planted_product_right(fault)
    assert is_planted_product_right("none")


@pytest.mark.parametrize("fault", ["late wait", "wrong stride", "wrong start", "wrong order"])
def test_a_fault_of_a_warp_group_gives_wrong_numbers(fault):
    assert not is_planted_product_right(fault)


def test_bank_conflicts_are_counted():
    emulator.controls().take_counters()
    assert planted("bank conflict") == RIGHT
    # Two accesses by two warps, in four quarters each, with eight lanes on the same banks.
    assert emulator.controls().take_counters().bank_conflicts == 2 * 2 * 4 * 7


def test_the_host_cannot_read_device_memory():
    emulator.controls()
    code = "from tools import emulator; emulator.controls().run_planted('host read')"
    python(code, status=-signal.SIGSEGV)


@pytest.mark.parametrize(
    ("grid", "threads", "shared_kb", "allowed_kb", "starts"),
    [
        ((2, 2, 2), 1024, 48, 48, True),
        ((1, 1, 1), 32, 99, 99, True),
        ((1, 1, 1), 32, 49, 48, False),
        ((1, 1, 1), 32, 100, 100, False),
        ((0, 1, 1), 32, 0, 48, False),
        ((1, 65536, 1), 32, 0, 48, False),
        ((1, 1, 65536), 32, 0, 48, False),
        ((1, 1, 1), 1056, 0, 48, False),
    ],
)
def test_launch_limits(grid, threads, shared_kb, allowed_kb, starts):
    assert (
        emulator.controls().can_launch(grid, threads, shared_kb << 10, allowed_kb << 10) == starts
    )
