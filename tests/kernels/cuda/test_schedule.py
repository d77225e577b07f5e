"""The fused kernels' thread blocks fill the chip evenly. tests/kernels checks their numbers."""

from functools import partial

import pytest

from blocksparse import patterns as P
from tests.kernels.test_long_groups import CASES
from tools import emulator
from tools.cases.oracle import assert_same_bits
from tools.emulator import schedule

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shape", schedule.SHAPES)
@pytest.mark.parametrize("name", schedule.PATTERNS)
def test_no_pass_is_far_from_even(name, shape):
    assert max(schedule.simulate(name, *shape).values()) <= 1.3


def test_the_simulation_sees_a_long_task_that_starts_last():
    steps = [9] * schedule.MULTIPROCESSORS * 10 + [99]
    assert schedule.over_ideal(steps, 1) > 1.9 and schedule.over_ideal(steps[::-1], 1) < 1.1


@pytest.mark.parametrize("key_pass", [False, True])
def test_splits_share_out_all_steps(key_pass):
    layout = P.bigbird().layout(8192)
    steps = schedule.task_steps(layout, 2, 4, 4, key_pass)
    assert sum(steps) == 8 * layout.to_blocks().sum() and max(steps) < 32


@pytest.mark.parametrize("name", CASES)
def test_the_long_cases_are_split_and_their_bits_do_not_depend_on_who_ends_last(name):
    def check(**settings):
        emulator.controls().take_counters()
        results = CASES[name].check(partial(emulator.run, **settings))
        return results, emulator.controls().take_counters().fences

    (forward, fences), (backward, _) = check(), check(reversed=True)
    assert fences > 0
    assert_same_bits(forward, backward)
