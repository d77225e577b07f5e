"""Show versions, the instruction set, the threads, the compiler and the state of CUDA."""

import argparse
import platform
import shutil
from importlib import metadata

from blocksparse import _kernels
from blocksparse._backends import glue as _glue
from blocksparse._backends import numpy as numpy_backend
from blocksparse._checks import printable

_PACKAGES = ("numpy", "scipy", "tensorflow", "tensorflow-cpu", "keras", "torch", "jax")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _compiler() -> str:
    names = [command[0] for command in _glue.compilers()]
    return next(filter(None, map(shutil.which, names)), "") or (
        f"none (tried {', '.join(names)}); TensorFlow and JAX need one at first use, unless the "
        "cache has their libraries"
    )


def run(options: argparse.Namespace) -> None:
    sets, obstacle = ", ".join(_kernels.instruction_sets()), _kernels.cuda_obstacle()
    facts = {
        "blocksparse": _version("blocksparse") or "not installed",
        "python": platform.python_version(),
        **{name: version for name in _PACKAGES if (version := _version(name))},
        "instruction set": f"{_kernels.default_instruction_set()} (this processor has {sets})",
        "threads": f"{numpy_backend.default_threads()}, unless the framework is told otherwise",
        "CUDA": f"not in use, so ops compute on the CPU: {obstacle}" if obstacle else "ready",
        "compiler": _compiler(),
        "cache": _glue.cache_directory(),
    }
    for name, value in facts.items():
        print(f"{name:17}{printable(value)}")
