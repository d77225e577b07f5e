"""Puts the compiled module, and what the framework glue is later built from, in the package."""

import filecmp
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import pybind11

from buildtools.cuda import find_toolkit
from buildtools.objects import Unit, alone_in, combine, compile_all
from buildtools.sources import ROOT, SOURCE, compile_command, cpu_units, host_compiler

OBJECTS = ROOT / "build" / "objects"
MODULE_FILE = f"_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"


def _install(source: Path, target: Path) -> None:
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a running process may have it mapped
    shutil.copy(source, target)


def _install_glue_inputs(libraries: Sequence[Path], directory: Path) -> None:
    sources = [*SOURCE.glob("kernels/**/*.h"), *SOURCE.glob("ops/*/*")]
    files = {directory / path.relative_to(SOURCE): path for path in sources}
    files |= {directory / library.name: library for library in libraries}
    for stale in {path for path in directory.rglob("*") if path.is_file()} - set(files):
        stale.unlink()
    for target, source in files.items():
        _install(source, target)


def binding_unit(source: Path = SOURCE / "ops/python_module.cc", *flags: str) -> Unit:
    includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    return Unit(source, [*compile_command(host_compiler()), *includes, *flags])


def link_package(
    module: Path, bindings: Sequence[Unit], kernels: Sequence[Unit], runtimes: Sequence[Path] = ()
) -> None:
    """Writes the module at `module`, and the folder `_native` beside it."""
    objects = compile_all([*kernels, *bindings], OBJECTS)
    archive = combine("libkernels.a", [os.environ.get("AR", "ar"), "qcsD"], objects[: len(kernels)])
    link = [*compile_command(host_compiler()), "-shared", "-Wl,--exclude-libs,ALL", "-o"]
    inputs = [*objects[len(kernels) :], archive, *runtimes]
    linked = combine(module.name, link, inputs, ["-ldl", "-lrt"])
    with alone_in(OBJECTS):
        _install(linked, module)
        _install_glue_inputs([archive, *runtimes], module.parent / "_native")


def build_package(module: Path) -> None:
    if sys.platform != "linux":
        sys.exit("blocksparse builds on Linux only. On Windows, use WSL.")
    command, toolkit = compile_command(host_compiler()), find_toolkit()
    cuda = toolkit.units() if toolkit else [Unit(SOURCE / "kernels/cuda/absent.cc", command)]
    runtimes = [toolkit.runtime] if toolkit else []
    link_package(module, [binding_unit()], [*cuda, *cpu_units(command)], runtimes)
