"""Puts the compiled module, and what the framework glue is later built from, in the package."""

import filecmp
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pybind11

from buildtools.objects import Unit, combine, compile_all
from buildtools.sources import ROOT, SOURCE, compile_command, cpu_units, host_compiler

OBJECTS = ROOT / "build" / "objects"


def _install(source: Path, target: Path) -> None:
    if target.exists() and filecmp.cmp(source, target, shallow=False):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # a running process may have it mapped
    shutil.copy(source, target)


def _install_glue_inputs(archive: Path, directory: Path) -> None:
    sources = [*SOURCE.glob("kernels/*/*.h"), *SOURCE.glob("ops/*/*")]
    files = {directory / path.relative_to(SOURCE): path for path in sources}
    files[directory / archive.name] = archive
    for stale in {path for path in directory.rglob("*") if path.is_file()} - set(files):
        stale.unlink()
    for target, source in files.items():
        _install(source, target)


def build_package(module: Path) -> None:
    """Writes the module `_kernels` at `module`, and the folder `_native` beside it."""
    if sys.platform != "linux":
        sys.exit("blocksparse builds on Linux only. On Windows, use WSL.")
    command = compile_command(host_compiler())
    includes = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    binding = Unit(SOURCE / "ops/python_module.cc", [*command, *includes])
    binding_object, *objects = compile_all([binding, *cpu_units(command)], OBJECTS)
    archive = combine("libkernels.a", [os.environ.get("AR", "ar"), "qcsD"], objects)
    link = [*command, "-shared", "-Wl,--exclude-libs,ALL", "-o"]
    _install(combine(module.name, link, [binding_object, archive]), module)
    _install_glue_inputs(archive, module.parent / "_native")
