"""Links the package's built kernels again, with the interpreter in place of both devices."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from buildtools.cuda import find_toolkit
from buildtools.objects import Unit, combine, compile_all
from buildtools.package import MODULE_FILE, OBJECTS, binding_unit
from buildtools.sources import ROOT, compile_command, host_compiler

HERE = Path(__file__).parent
ARCHIVE = ROOT / "blocksparse/_native/libkernels.a"


@functools.cache
def _link() -> Path:
    toolkit = find_toolkit() or sys.exit("There is no machine code to run without nvcc.")
    includes = [f"-I{HERE.parent}"]
    command = [*compile_command(host_compiler()), *includes]
    # Rounding modes change at run time, and a product must not fuse with a later sum.
    interpreting = [*command, "-O3", "-frounding-math", "-ffp-contract=off"]
    units = [
        binding_unit(HERE / "controls.cc", *includes),
        binding_unit(),
        Unit(HERE / "route.cc", command),
        Unit(HERE / "runtime.cc", [*toolkit.command(), *includes]),
        *(Unit(path, interpreting) for path in sorted(HERE.glob("interpreter/*.cc"))),
    ]
    # The linker takes from the archive only what is still missing, and so leaves out cpu/run.cc.
    link = [*command, "-shared", "-Wl,--exclude-libs,ALL,-Bsymbolic", "-o"]
    return combine(MODULE_FILE, link, [*compile_all(units, OBJECTS), ARCHIVE], ["-ldl"])


@functools.cache
def _module(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"interpreted.{name}", _link())
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernels() -> ModuleType:
    """As `blocksparse._kernels`, but whatever that runs on the CPU runs as machine code."""
    return _module("_kernels")


def interpreter() -> ModuleType:
    return _module("_machine")
