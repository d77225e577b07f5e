"""Timing that stands up to a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

_Name = TypeVar("_Name")
_SHORTEST_SAMPLE = 0.02  # seconds


def sample_seconds(
    run: Callable[[], object], repeats: int, wait: Callable[[], object] = lambda: None
) -> float:
    """Of one run, on average."""
    time.sleep(0.01)  # lets the idle threads of the last run stop spinning
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def median_of_samples(
    samplers: Mapping[_Name, Callable[[int], float]], rounds: int, repeat: bool = True
) -> dict[_Name, float]:
    """Takes their samples in turn, so that a slow spell hits all alike.

    Each is given a number of repeats, as `sample_seconds` is. That number follows the fastest
    sample so far, since waking the threads can make a short first one many times too slow.
    """
    first = {name: sample(1) for name, sample in samplers.items()} if repeat else {}
    samples: dict[_Name, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sample in samplers.items():
            extra = int(_SHORTEST_SAMPLE / min([first[name], *samples[name]])) if repeat else 0
            samples[name].append(sample(1 + extra))
    return {name: statistics.median(own) for name, own in samples.items()}


def median_seconds(
    runs: Mapping[_Name, Callable[[], object]],
    rounds: int = 7,
    wait: Callable[[], object] = lambda: None,
    warm_up: bool = True,
) -> dict[_Name, float]:
    """Warms each up, then times them in turn.

    `wait` returns when a device has finished the work that it was given. Runs of many seconds
    can do without `warm_up`.
    """
    samplers = {name: partial(sample_seconds, run, wait=wait) for name, run in runs.items()}
    for sample in samplers.values() if warm_up else ():
        sample(1)
    return median_of_samples(samplers, rounds, repeat=warm_up)
