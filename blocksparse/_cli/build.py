"""Compile the ops for TensorFlow and JAX ahead of time, and print the library's path."""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from blocksparse._backends import glue as _glue
from blocksparse._checks import expanded, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: the cache")


def run(options: argparse.Namespace) -> None:
    directory = Path(expanded(options.output or _glue.cache_directory())).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    # Importing the framework builds into the cache, so the cache is moved there first.
    os.environ["BLOCKSPARSE_CACHE_DIR"] = str(directory)
    glues = []
    if find_spec("tensorflow"):
        from blocksparse._backends.tensorflow import library

        glues.append(library.glue())
    if find_spec("jax"):
        from blocksparse._backends.jax import library as jax_library

        glues.append(jax_library.glue())
    if not glues:
        raise ValueError("neither TensorFlow nor JAX is installed, and PyTorch needs no build")
    first, *others = (_glue.build_in(glue, directory) for glue in glues)
    for path in others:
        print(f"also built {printable(path)}", file=sys.stderr)
    print(printable(first) if os.isatty(1) else first)  # a script needs the exact path
