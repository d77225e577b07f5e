"""The machine's limit for multiply-adds, and the memory that a run takes."""

import ctypes
import functools
import multiprocessing
import platform
import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from blocksparse import _arrays
from buildtools.objects import Unit, combine, compile_all
from buildtools.package import OBJECTS
from buildtools.sources import INSTRUCTION_SETS, compile_command, host_compiler

_VECTORS = {"generic": (16, 16), "neon": (16, 32), "avx2": (32, 16)}  # bytes, and registers


@functools.cache
def _peak_program(isa: str) -> Path:
    size, registers = _VECTORS.get(isa, (64, 32))
    command = compile_command(host_compiler())
    flags = [f"-DVECTOR_BYTES={size}", f"-DVECTOR_REGISTERS={registers}"]
    flags += INSTRUCTION_SETS.get(platform.machine(), {}).get(isa, [])
    objects = compile_all([Unit(Path(__file__).with_name("fma_peak.cc"), command + flags)], OBJECTS)
    return combine("fma_peak", [*command, "-o"], objects)


def fma_peak(isa: str) -> float:
    """GFLOP/s on all threads: the best of five runs."""
    command = [str(_peak_program(isa)), str(_arrays.default_threads())]
    return max(float(subprocess.check_output(command)) for _ in range(5))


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
