"""Timing that stands up to a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

_Name = TypeVar("_Name")
_SHORTEST_SAMPLE = 0.02  # seconds


def _seconds(run: Callable[[], object], repeats: int, wait: Callable[[], object]) -> float:
    time.sleep(0.01)  # lets the idle threads of the last run stop spinning
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def median_seconds(
    runs: Mapping[_Name, Callable[[], object]],
    rounds: int = 7,
    wait: Callable[[], object] = lambda: None,
    warm_up: bool = True,
) -> dict[_Name, float]:
    """Warms each up, then times them in turn, so that a slow spell hits all alike.

    `wait` returns when a device has finished the work that it was given. Runs of many seconds
    can do without `warm_up`.
    """
    repeats = dict.fromkeys(runs, 1)
    for name, run in runs.items() if warm_up else ():
        _seconds(run, 1, wait)
        repeats[name] = 1 + int(_SHORTEST_SAMPLE / _seconds(run, 1, wait))
    samples = [
        {name: _seconds(run, repeats[name], wait) for name, run in runs.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(sample[name] for sample in samples) for name in runs}
