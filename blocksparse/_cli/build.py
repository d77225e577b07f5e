"""Compile the framework glue ahead of time, and print the library's path."""

import argparse
import os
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
    print(_glue.build_in(tensorflow_part("library").glue(), directory))
