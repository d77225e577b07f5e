"""Builds the package's native parts again, with the emulator in place of both devices."""

import functools
from pathlib import Path

from buildtools.objects import Unit
from buildtools.package import MODULE_FILE, binding_unit, link_package
from buildtools.sources import ROOT, SOURCE, compile_command, cpu_units, host_compiler

HERE = Path(__file__).parent
SITE = ROOT / "build" / "emulated"


def emulated_units(command, *more_flags):
    """The kernel library, whose CPU entry leads to the emulated CUDA kernels."""
    # The emulator's headers come first, and so hide the real ptx.h. Fortified jumps refuse fibers.
    flags = [
        f"-I{HERE / 'include'}",
        f"-I{HERE.parent}",
        "-U_FORTIFY_SOURCE",
        "-fcf-protection=none",
    ]
    emulating = [*host_compiler(), *flags, *command[len(host_compiler()) :], *more_flags, "-xc++"]
    sources = [*SOURCE.glob("kernels/cuda/**/*.cu"), *HERE.glob("*.cc"), *HERE.glob("*.cu")]
    return [
        *(Unit(path, emulating) for path in sorted(sources) if path.name != "controls.cc"),
        *(unit for unit in cpu_units(command) if unit.source != SOURCE / "kernels/cpu/run.cc"),
    ]


@functools.cache
def build():
    """The path of the module."""
    bindings = [binding_unit(), binding_unit(HERE / "controls.cc", f"-I{HERE.parent}")]
    link_package(SITE / MODULE_FILE, bindings, emulated_units(compile_command(host_compiler())))
    return SITE / MODULE_FILE
