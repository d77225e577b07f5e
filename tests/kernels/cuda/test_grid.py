"""More tasks than one launch can take."""

import numpy as np
import pytest

from tools import emulator

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("most", [7, 20, 35, 69, 70, 1000])
def test_each_task_comes_once_and_in_order(most):
    tasks = np.array(emulator.controls().sliced_tasks((3, 5, 7), most, 1))
    assert tasks[:, 1:].tolist() == [list(task) for task in np.ndindex(3, 5, 7)]
    assert np.bincount(tasks[:, 0]).max() <= most


@pytest.mark.parametrize("parts", [0, 2, 7, 9])
@pytest.mark.parametrize("heads", [2, 7, 15, 99])
def test_the_last_heads_take_their_first_parts_side_by_side(heads, parts):
    tasks = emulator.controls().sliced_tasks((3, 5, 7), 1000, 1, heads, parts)
    every, early = list(np.ndindex(3, 5, 7)), 7 * max(15 - heads, 0)
    last = sorted(every[early:], key=lambda task: min(task[2], parts))
    assert [tuple(x[1:]) for x in tasks] == every[:early] + last


@pytest.mark.parametrize(("heads", "parts"), [(1, 1), (3, 7), (641, 2**20 + 1), (1, 2**31 - 1)])
def test_the_numbers_of_the_largest_launch_divide_exactly(heads, parts):
    grid, every = ((2**31 - 1) // heads // parts, heads, parts), 1_000_003
    tasks = np.array(emulator.controls().sliced_tasks(grid, 2**31 - 1, every))
    numbers = np.arange(np.prod(grid) - 1, -1, -every)[::-1]
    np.testing.assert_array_equal(tasks[:, 1:].T, np.unravel_index(numbers, grid))


def test_a_head_that_no_launch_can_take_is_refused():
    emulator.kernels()  # which turns the C++ error into Python's
    with pytest.raises(ValueError, match="too large for a GPU: it has 8 tasks"):
        emulator.controls().sliced_tasks((1, 1, 8), 7, 1)
