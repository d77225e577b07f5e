"""Builds targets of CMakeLists.txt with CMake and Ninja."""

import contextlib
import hashlib
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path

import cmake
import ninja
import pybind11
from filelock import FileLock

from buildtools.places import MODULE_SUFFIX, ROOT

_CMAKE = Path(cmake.CMAKE_BIN_DIR, "cmake")
_MOST_JOBS = 8  # each nvcc needs about a gigabyte


@contextlib.contextmanager
def built(target: str, settings: Mapping[str, str] = {}, **environment: str) -> Iterator[Path]:
    """Gives the build folder, in which no other process builds meanwhile.

    `settings` are variables of CMakeLists.txt, which the folder remembers. `environment` may
    change CXX, CXXFLAGS and AR. CMake reads those only once, so each choice has its own folder.
    """
    environment = {**os.environ, **environment}
    toolchain = ROOT, *(environment.get(name) for name in ("CXX", "CXXFLAGS", "AR"))
    folder = ROOT / "build" / "cmake" / hashlib.sha256(repr(toolchain).encode()).hexdigest()[:10]
    settings = {
        "CMAKE_BUILD_TYPE": "",
        "CMAKE_MAKE_PROGRAM": f"{ninja.BIN_DIR}/ninja",
        "MODULE_SUFFIX": MODULE_SUFFIX,
        "PYTHON_INCLUDES": f"{pybind11.get_include()};{sysconfig.get_path('include')}",
        **settings,
    }
    configure = [
        f"-S{ROOT}",
        f"-B{folder}",
        "-GNinja",
        *(f"-D{k}={v}" for k, v in settings.items()),
    ]
    jobs = min(_MOST_JOBS, len(os.sched_getaffinity(0)))
    build = ["--build", str(folder), "--target", target, "--parallel", str(jobs)]
    with FileLock(folder / "lock"):
        if subprocess.call([_CMAKE, *configure], env=environment, stdout=subprocess.DEVNULL):
            sys.exit("CMake could not set up the build. Install g++ or clang, or set CXX.")
        if subprocess.call([_CMAKE, *build], env=environment, stdout=sys.__stderr__):
            advice = " BLOCKSPARSE_CUDA=0 builds without CUDA." if settings.get("NVCC") else ""
            sys.exit(f"The build of blocksparse failed.{advice}")
        yield folder
