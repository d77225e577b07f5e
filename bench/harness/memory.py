"""The memory that a run takes."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from blocksparse._measure.memory import resident_rise


def _rise(make_run: Callable[[], Callable[[], object]]) -> int:
    if (rise := resident_rise(make_run())) is None:
        raise OSError("this system does not tell a process's peak memory")
    return rise


def peak_bytes(make_run: Callable[[], Callable[[], object]]) -> int:
    """How far the resident memory rises during a first run, with its tracing and its results.

    It runs in a new process, since an allocator would hide a second run in what it has kept.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_rise, make_run).result()
