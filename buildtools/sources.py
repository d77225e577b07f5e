"""Which files make up the kernel library, and the flags of each."""

import os
import platform
import shlex
from collections.abc import Sequence
from pathlib import Path

from buildtools.objects import Unit

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src"

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# By machine, then by file under src/kernels/cpu/isa. Every machine also has `generic`.
INSTRUCTION_SETS: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "avx2": _AVX2,
        "avx512": _AVX512,
        "avx512_vnni": [*_AVX512, "-mavx512vnni"],
        "avx512_bf16": [*_AVX512, "-mavx512bf16"],
    },
    "aarch64": {"neon": [], "neon_dot": ["-march=armv8.2-a+dotprod"]},
}

FLAGS = [
    *("-std=c++17", "-O2", "-ffp-contract=fast", "-Wall", "-Wextra"),
    *("-fPIC", "-fvisibility=hidden", "-pthread"),
]


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compile_command(compiler: Sequence[str]) -> list[str]:
    return [*compiler, *FLAGS, f"-I{SOURCE}", *shlex.split(os.environ.get("CXXFLAGS", ""))]


def cpu_units(command: Sequence[str], machine: str = platform.machine()) -> list[Unit]:
    """All that the CPU kernels need, the slowest files first."""
    kernels = SOURCE / "kernels"
    sets = {**INSTRUCTION_SETS.get(machine, {}), "generic": []}
    portable = sorted({*kernels.glob("c[op]*/**/*.cc")} - {*kernels.glob("cpu/isa/*")})
    return [
        *(Unit(kernels / f"cpu/isa/{name}.cc", [*command, *sets[name]]) for name in sets),
        *(Unit(path, command) for path in portable),
    ]
