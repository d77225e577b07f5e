"""The machine's limit for multiply-adds, and the memory that a run takes."""

import ctypes
import functools
import platform
import re
import subprocess
from collections.abc import Callable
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


def peak_bytes(run: Callable[[], object]) -> int:
    """How far the resident memory rises during a run, its results included."""
    ctypes.CDLL(None).malloc_trim(0)  # or the run could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_bytes("VmRSS")
    run()
    return _resident_bytes("VmHWM") - before
