"""The medians behind `blocksparse bench`, on samplers that only compute a time."""

import pytest

from blocksparse._measure.timing import median_of_samples

RUN, WAKING = 2e-4, 1e-3


def sampler(first_delay):
    delays = [first_delay]
    return lambda repeats: RUN + (delays.pop() if delays else WAKING) / repeats


def test_a_stalled_first_sample_does_not_slow_the_others():
    seconds = median_of_samples({"steady": sampler(WAKING), "stalled": sampler(0.05)}, rounds=7)
    assert seconds == pytest.approx({"steady": RUN, "stalled": RUN}, rel=0.1)
