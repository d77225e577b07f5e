"""Finds nvcc, and says how to build the CUDA kernels with it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from buildtools.places import SOURCE

# Ampere and Ada, Hopper, and the two lines of Blackwell, as compute capability times ten.
_DEFAULT_CHIPS = (80, 90, 100, 120)
_OLDEST_CHIP = 80


class Toolkit(NamedTuple):
    nvcc: Path
    runtime: Path  # libcudart_static.a
    chips: list[int]  # that get machine code

    def command(self) -> list[str]:
        host = ["-ccbin", shlex.split(compiler)[-1]] if (compiler := os.environ.get("CXX")) else []
        return [
            *(str(self.nvcc), *host, "-std=c++17", "-O2", f"-I{SOURCE}"),
            "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra",
            *shlex.split(os.environ.get("NVCCFLAGS", "")),
        ]

    def cmake_settings(self) -> dict[str, str]:
        return {
            "NVCC": ";".join(self.command()),
            "CUDA_RUNTIME": str(self.runtime),
            "CUDA_CHIPS": ";".join(map(str, self.chips)),
        }


def _find_nvcc() -> Path:
    if home := os.environ.get("CUDA_HOME"):
        places = [f"{home}/bin/nvcc"]
    else:
        from_pypi = f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin/nvcc"
        places = ["nvcc", "/usr/local/cuda/bin/nvcc", from_pypi]
    for place in places:
        if found := shutil.which(place):
            return Path(found)
    raise LookupError(f"there is no {' or '.join(places)}")


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def _chips(nvcc: Path) -> list[int]:
    """Follows BLOCKSPARSE_CUDA_ARCHS, such as "90", "8.6,9.0" or "sm_80 sm_120"."""
    listed = re.findall(r"^sm_(\d+)$", _output(nvcc, "--list-gpu-code"), re.MULTILINE)
    known = sorted(chip for chip in map(int, listed) if chip >= _OLDEST_CHIP)
    wish = os.environ.get("BLOCKSPARSE_CUDA_ARCHS", "")
    names = [name.removeprefix("sm_").replace(".", "") for name in re.findall(r"[^,;\s]+", wish)]
    if not set(names) <= set(map(str, known)):
        sys.exit(
            f"BLOCKSPARSE_CUDA_ARCHS must list some of {','.join(map(str, known))}, for which "
            f"{nvcc} can build the kernels, got '{wish}'"
        )
    return sorted(set(map(int, names))) or [chip for chip in _DEFAULT_CHIPS if chip in known]


def _inspect(nvcc: Path) -> Toolkit:
    if not re.search(r"release 1[23]\.", _output(nvcc, "--version")):
        raise LookupError(f"{nvcc} is not version 12 or 13")
    # Only nvcc knows where its toolkit is, since what is on the PATH may be a script.
    plan = _output(nvcc, "--dryrun", "kernel.cu")
    tops = re.findall(r"^#\$ TOP=(.*)", plan, re.MULTILINE)
    folders = [*re.findall(r'"-L([^"]+)"', plan), *(f"{top}/lib" for top in tops)]
    for folder in [*folders, f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"]:
        if (runtime := Path(folder) / "libcudart_static.a").exists():
            return Toolkit(nvcc, runtime.resolve(), _chips(nvcc))
    raise LookupError(f"the toolkit of {nvcc} has no libcudart_static.a")


def find_toolkit() -> Toolkit | None:
    """Follows BLOCKSPARSE_CUDA: 1 for always, 0 for never, unset for wherever it is possible."""
    wish = os.environ.get("BLOCKSPARSE_CUDA", "")
    if wish not in ("", "0", "1"):
        sys.exit(f"BLOCKSPARSE_CUDA must be 0, 1 or unset, got '{wish}'")
    try:
        if wish == "0":
            raise LookupError("BLOCKSPARSE_CUDA is 0")
        return _inspect(_find_nvcc())
    except LookupError as reason:
        if wish == "1":
            sys.exit(f"BLOCKSPARSE_CUDA is 1, but {reason}. Set CUDA_HOME to a CUDA toolkit.")
        print(f"Building blocksparse without its CUDA kernels: {reason}.", file=sys.stderr)
        return None
