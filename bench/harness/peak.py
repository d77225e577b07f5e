"""The machine's limit for multiply-adds."""

import functools
import subprocess
from pathlib import Path

from blocksparse._backends import numpy as numpy_backend
from buildtools.cmake import built


@functools.cache
def _peak_program(isa: str) -> Path:
    with built(f"fma_peak_{isa}") as folder:
        return folder / "bench" / f"fma_peak_{isa}"


def fma_peak(isa: str) -> float:
    """GFLOP/s on all threads: the best of five runs."""
    command = [str(_peak_program(isa)), str(numpy_backend.default_threads())]
    return max(float(subprocess.check_output(command)) for _ in range(5))
