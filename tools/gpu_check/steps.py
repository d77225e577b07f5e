"""The steps of the check, in order, as commands with time limits."""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from buildtools.places import ROOT
from tools.gpu_check.gpus import installed_gpus

STEPS = ["build", "smoke", "timing", "training", "tests", "sanitizers", "profile"]
_SANITIZERS = ["memcheck", "racecheck", "synccheck", "initcheck"]
# In seconds. The timing's counts from the start of the check, so that the first three steps take
# five minutes. The others are there to end a hang, and leave room for a slow first import.
LIMITS = {
    **{"compile": 600, "machine": 120, "flex-ahead": 130, "smoke": 240, "smoke-jax": 240},
    **{"timing": 295, "training": 180, "jax-device": 120, "bindings": 300},
    **{"kernels": 300, "kernels-mma.sync": 300, **dict.fromkeys(_SANITIZERS, 240)},
    **{"ncu": 180, "ncu-report": 20},
}
_LEAST_TIMING = 100  # for the cases of the aims, however slow the steps before were
_DRY_RUN_LIMIT = 900
_BINDINGS = [f"torch/test_{x}" for x in ("attention", "eager", "selections", "sequences")]
_BINDINGS += [f"torch/test_{x}" for x in ("runner", "tracers", "host")]
_BINDINGS += ["jax/test_attention", "jax/test_graphs"]
_TIMING_RESERVE = 8  # for its tables
_SECTIONS = ["SpeedOfLight", "LaunchStats", "Occupancy", "SchedulerStats", "WarpStateStats"]


class Command(NamedTuple):
    step: str
    name: str
    words: Sequence[object] | None  # None for what needs a real GPU, in a dry run
    seconds: float
    environment: Mapping[str, str]
    beside: bool = False  # the commands after it start at once
    optional: bool = False  # it only saves time, so it cannot fail the check


WAIT = None  # among commands: until those that run beside the others have ended


def _tool(name: str) -> str:
    """A program of the CUDA toolkit, which need not be on the PATH."""
    nvcc, home = shutil.which("nvcc"), os.environ.get("CUDA_HOME", "/usr/local/cuda")
    folders = [*os.get_exec_path(), f"{home}/bin", *([Path(nvcc).resolve().parent] if nvcc else [])]
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or name


def _sanitizer(tool: str) -> list[str]:
    words = [_tool("compute-sanitizer"), "--tool", tool, "--error-exitcode", "1"]
    words += ["--launch-timeout", "0", "--report-api-errors", "no", "--print-limit", "20"]
    # initcheck must also see what PyTorch's kernels write.
    return words if tool == "initcheck" else [*words, "--kernel-name", "kns=blocksparse"]


def _profiler(report: Path) -> list[object]:
    # By default ncu would lock the clocks of a GPU that others may share.
    words = [_tool("ncu"), "--clock-control", "none", "--force-overwrite", "--export", report]
    words += ["--kernel-name-base", "mangled", "--kernel-name", "regex:blocksparse"]
    return [*words, *(word for section in _SECTIONS for word in ("--section", section))]


def _processes(share: float) -> list[object]:
    """pytest's options. Most of a test's time goes to its float64 reference, on one core."""
    return ["--numprocesses", min(16, max(1, round(share * len(os.sched_getaffinity(0)))))]


def commands(
    results: Path, dry_run: bool, time_limit: float | None, builds: bool = True
) -> Iterator[Command | None]:
    """Draw each when it is due. `time_limit` replaces each command's own."""
    start = time.monotonic()
    limits = {name: time_limit or (_DRY_RUN_LIMIT if dry_run else x) for name, x in LIMITS.items()}
    path = filter(None, [str(ROOT / "examples"), os.environ.get("PYTHONPATH")])
    shared = {
        "BENCH_DRY_RUN": "1" if dry_run else "",
        "BLOCKSPARSE_CACHE_DIR": str(ROOT / "build" / "cache"),
        "BLOCKSPARSE_CUDA_KERNELS": "hopper",
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }

    def command(step: str, name: str, words: Sequence[object] | None, **more: str) -> Command:
        return Command(step, name, words, limits[name], shared | more)

    def on_gpu(*words: object) -> Sequence[object] | None:
        return None if dry_run else words

    python = [sys.executable, *(["-m", "tools.emulator"] if dry_run else [])]
    pytest = [*python, "-m", "pytest", "-q", f"--torch-device={'cpu' if dry_run else 'cuda'}"]
    # A CUDA error fails all later tests of its process, and a test that hangs must be named.
    pytest += ["--tb=short", "--maxfail=30"]
    ends_hangs = ["-o", "faulthandler_timeout=120", "-o", "faulthandler_exit_on_timeout=true"]
    parallel = [*pytest, *([] if dry_run else ends_hangs)]
    kernels = [*parallel, *_processes(0.7), "tests/kernels", "-k", "torch"]
    kernels += ["-m", "sanitized"] if dry_run else []
    # `make test` has run the others, which take minutes on the emulator.
    files = [f"tests/backends/{x}.py" for x in (_BINDINGS[:1] if dry_run else _BINDINGS)]
    bindings = [*parallel, *_processes(0.3), *files]
    one_thread = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    jax_device = "import jax; assert jax.default_backend() == 'gpu', 'JAX sees no GPU'"
    report = results.with_name("profile.ncu-rep")
    profiled = [*([] if dry_run else _profiler(report)), *python, "-m", "bench.gpu.once"]

    def module(name: str) -> list[object]:
        return [*python, "-m", f"tools.gpu_check.{name}", results]

    def sanitized(tool: str) -> Command:
        # A damaged table leaves results unwritten on purpose, and the test copies them all.
        chosen = "torch and not damaged" if tool == "initcheck" else "torch"
        words = on_gpu(*_sanitizer(tool), *pytest, "tests/kernels", "-m", "sanitized", "-k", chosen)
        # PyTorch's allocator would hide an overrun inside its own large blocks.
        return command("sanitizers", tool, words, PYTORCH_NO_CUDA_MEMORY_CACHING="1")

    flex = command("timing", "flex-ahead", [sys.executable, "-m", "bench.gpu.flex_ahead"])
    yield flex._replace(beside=True, optional=True)
    if builds:  # a dry run's Python builds the emulator as it starts
        build = ["-c", ""] if dry_run else ["-m", "tools.gpu_check.build"]
        yield command("build", "compile", [*python, *build])
    yield command("build", "machine", module("machine"))
    yield command("smoke", "smoke-jax", module("smoke_jax"), **one_thread)._replace(beside=True)
    yield command("smoke", "smoke", module("smoke"), **one_thread)
    yield WAIT  # the timing must have the GPU to itself
    if not (time_limit or dry_run):
        limits["timing"] = max(limits["timing"] - round(time.monotonic() - start), _LEAST_TIMING)
    seconds = max(limits["timing"] - _TIMING_RESERVE, limits["timing"] / 2)
    timing = [*python, "-m", "bench.gpu", "--results", results, "--seconds", seconds]
    yield command("timing", "timing", timing)
    yield command("training", "training", module("training"))
    yield command("tests", "jax-device", on_gpu(*python, "-c", jax_device))._replace(beside=True)
    yield command("tests", "bindings", bindings, **one_thread)._replace(beside=True)
    yield command("tests", "kernels", kernels, **one_thread)
    if dry_run or any(gpu.chip // 10 == 9 for gpu in installed_gpus()):
        yield command("tests", "kernels-mma.sync", [*kernels, "--no-hopper-kernels"], **one_thread)
    yield WAIT
    yield from map(sanitized, _SANITIZERS)
    yield command("profile", "ncu", profiled)
    # This fails if ncu, without an error, profiled no kernel.
    yield command("profile", "ncu-report", on_gpu(_tool("ncu"), "--import", report))
