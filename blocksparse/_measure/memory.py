"""The host's memory: how much a run takes, and how much there is."""

import contextlib
import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path


def _field(file: str, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(file).read_text())[0])


def resident_rise(run: Callable[[], object]) -> int | None:
    """How far the resident memory rises during a run; None where the system does not tell."""
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or the run would hide in what the allocator has kept
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _field("/proc/self/status", "VmRSS")
        run()
        return max(0, _field("/proc/self/status", "VmHWM") - before)
    except (OSError, AttributeError, IndexError):
        return None


def available_bytes() -> int:
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, IndexError):
        free = _field("/proc/meminfo", "MemAvailable")
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", container_limit).read_text())
            free = min(free, limit - _field("/proc/self/status", "VmRSS"))
    return free
