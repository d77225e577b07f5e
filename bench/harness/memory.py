"""The memory that a run takes."""

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def _resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _rise(make_run: Callable[[], Callable[[], object]]) -> int:
    run = make_run()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_bytes("VmRSS")
    run()
    return _resident_bytes("VmHWM") - before


def peak_bytes(make_run: Callable[[], Callable[[], object]]) -> int:
    """How far the resident memory rises during a first run, with its tracing and its results.

    It runs in a new process, since an allocator would hide a second run in what it has kept.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_rise, make_run).result()
