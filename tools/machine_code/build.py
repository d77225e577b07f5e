"""Links the package's built kernels again, with the interpreter in place of both devices."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from buildtools.cmake import built
from buildtools.cuda import find_toolkit
from buildtools.places import MODULE_FILE


@functools.cache
def _build() -> Path:
    toolkit = find_toolkit() or sys.exit("There is no machine code to run without nvcc.")
    with built("interpreted", toolkit.cmake_settings()) as folder:
        return folder


def archive() -> Path:
    """The kernel library, which holds the machine code."""
    return _build() / "with_cuda" / "libkernels.a"


@functools.cache
def _module(name: str) -> ModuleType:
    path = _build() / "interpreted" / MODULE_FILE
    spec = importlib.util.spec_from_file_location(f"interpreted.{name}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernels() -> ModuleType:
    """As `blocksparse._kernels`, but whatever that runs on the CPU runs as machine code."""
    return _module("_kernels")


def interpreter() -> ModuleType:
    return _module("_machine")
