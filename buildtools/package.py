"""Puts the compiled module, and what the framework glue is later built from, in the package."""

import filecmp
import shutil
import sys
from pathlib import Path

from buildtools.cmake import built
from buildtools.cuda import find_toolkit
from buildtools.places import MODULE_FILE, SOURCE


def _copy(source: Path, target: Path) -> None:
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a running process may have it mapped
    shutil.copy(source, target)


def install(package: Path, destination: Path, *runtimes: Path) -> None:
    """Copies the module of CMake's folder `package`, and writes `_native` beside the copy."""
    native = destination.parent / "_native"
    sources = [*SOURCE.glob("kernels/**/*.h"), *SOURCE.glob("ops/*/*")]
    files = {native / path.relative_to(SOURCE): path for path in sources}
    files |= {native / library.name: library for library in (package / "libkernels.a", *runtimes)}
    for stale in {path for path in native.rglob("*") if path.is_file()} - set(files):
        stale.unlink()
    for target, source in {**files, destination: package / MODULE_FILE}.items():
        _copy(source, target)


def build_package(destination: Path) -> None:
    if sys.platform != "linux":
        sys.exit("blocksparse builds on Linux only. On Windows, use WSL.")
    if toolkit := find_toolkit():
        with built("with_cuda", toolkit.cmake_settings()) as folder:
            install(folder / "with_cuda", destination, toolkit.runtime)
    else:
        with built("without_cuda") as folder:
            install(folder / "without_cuda", destination)
