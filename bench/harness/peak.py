"""The machine's limit for multiply-adds."""

import functools
import platform
import subprocess
from pathlib import Path

from blocksparse._backends import numpy as numpy_backend
from buildtools.objects import Unit, combine, compile_all
from buildtools.package import OBJECTS
from buildtools.sources import INSTRUCTION_SETS, compile_command, host_compiler

# Bytes, and registers.
_VECTORS = {
    "generic": (16, 16),
    "neon": (16, 32),
    "neon_dot": (16, 32),
    "avx2": (32, 16),
    "avx512": (64, 32),
    "avx512_vnni": (64, 32),
    "avx512_bf16": (64, 32),
}


@functools.cache
def _peak_program(isa: str) -> Path:
    size, registers = _VECTORS[isa]
    command = compile_command(host_compiler())
    flags = [f"-DVECTOR_BYTES={size}", f"-DVECTOR_REGISTERS={registers}"]
    flags += INSTRUCTION_SETS.get(platform.machine(), {}).get(isa, [])
    objects = compile_all([Unit(Path(__file__).with_name("fma_peak.cc"), command + flags)], OBJECTS)
    return combine("fma_peak", [*command, "-o"], objects)


def fma_peak(isa: str) -> float:
    """GFLOP/s on all threads: the best of five runs."""
    command = [str(_peak_program(isa)), str(numpy_backend.default_threads())]
    return max(float(subprocess.check_output(command)) for _ in range(5))
