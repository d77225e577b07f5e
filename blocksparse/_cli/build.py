"""Compile the framework glue ahead of time, and print the library's path."""

import argparse
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from blocksparse import _glue
from blocksparse._frameworks import tensorflow_part


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="DIR", help="default: the cache")


def run(options: argparse.Namespace) -> None:
    directory = (options.output or _glue.cache_directory()).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    # Importing the framework builds into the cache, so the cache is moved there first.
    os.environ["BLOCKSPARSE_CACHE_DIR"] = str(directory)
    glues = [tensorflow_part("library").glue()] if find_spec("tensorflow") else []
    glues += [import_module("blocksparse._jax").glue()] if find_spec("jax") else []
    if not glues:
        raise ValueError("neither TensorFlow nor JAX is installed, and PyTorch needs no glue")
    first, *others = (_glue.build_in(glue, directory) for glue in glues)
    for path in others:
        print(f"also built {path}", file=sys.stderr)
    print(first)
