"""Times a GPU's work with CUDA events, apart from the time that the host takes to issue it."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from tools.harness.device import DRY_RUN

_WARM_UPS, _ROUNDS = (0, 1) if DRY_RUN else (1, 7)
_MOST_CALLS, _ROUND_SECONDS = 10, 0.05  # slow calls are fewer to a round
_HEAD_START_CYCLES = 30_000_000  # at least 10 ms


class Timing(NamedTuple):
    device: float  # seconds for one call
    host: float


def _on_host(calls: Sequence[Callable[[], Any]]) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    results = [call() for call in calls]
    return (time.perf_counter() - start) / len(calls), results


def _round(calls: Sequence[Callable[[], Any]]) -> tuple[Timing, list[Any]]:
    if DRY_RUN:
        host, results = _on_host(calls)
        return Timing(host, host), results
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU spins while the host queues all the calls, and so never waits between them.
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    host, results = _on_host(calls)
    end.record()
    end.synchronize()
    return Timing(1e-3 * start.elapsed_time(end) / len(calls), host), results


def _passes(
    count: int, first: Callable[[], Any], later: Sequence[Callable[[Any], Any]]
) -> tuple[list[Timing], list[Any]]:
    timing, results = _round([first] * count)
    timings, last = [timing], [results[-1]]
    for following in later:
        timing, results = _round([partial(following, x) for x in results])
        timings, last = [*timings, timing], [*last, results[-1]]
    return timings, last


def _calls_to_a_round(first: Callable[[], Any], later: Sequence[Callable[[Any], Any]]) -> int:
    _passes(1, first, later)  # which may compile
    seconds = sum(x.device for x in _passes(1, first, later)[0])
    return min(math.ceil(_ROUND_SECONDS / seconds), _MOST_CALLS)


def time_passes(
    first: Callable[[], Any], *later: Callable[[Any], Any]
) -> tuple[list[Timing], list[Any]]:
    """Each pass's median times and last result. A later pass takes a result of the one before."""
    count, rounds = 1 if DRY_RUN else _calls_to_a_round(first, later), []
    for _ in range(_WARM_UPS + _ROUNDS):
        timings, last = _passes(count, first, later)
        rounds.append(timings)
    return [
        Timing(median(x.device for x in samples), median(x.host for x in samples))
        for samples in zip(*rounds[_WARM_UPS:], strict=True)
    ], last
