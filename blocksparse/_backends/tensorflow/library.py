"""Builds and loads the library of ops for the installed TensorFlow."""

import functools
import sys
import threading
from pathlib import Path
from typing import Any

import tensorflow as tf

from blocksparse._backends.glue import Glue, library_path

_FRAMEWORK_LIBRARY = "libtensorflow_framework.so.2"
_loading = threading.Lock()


def glue() -> Glue:
    if tuple(int(part) for part in tf.__version__.split(".")[:2]) < (2, 19):
        raise RuntimeError(f"blocksparse needs TensorFlow 2.19 or later, got {tf.__version__}")
    flags = tf.sysconfig.get_compile_flags()
    includes = [flag[2:] for flag in flags if flag.startswith("-I")]
    if Path(sys.base_prefix, "conda-meta").is_dir():
        # conda-forge's TensorFlow shares Abseil's and Protobuf's headers with its environment.
        includes.append(str(Path(sys.base_prefix, "include")))
    return Glue(
        framework=f"tensorflow-{tf.__version__}",
        source="ops/tensorflow/library.cc",
        includes=tuple(includes),
        flags=tuple(flag for flag in flags if not flag.startswith("-I")),
        needs=(_FRAMEWORK_LIBRARY,),
        build=str(Path(tf.sysconfig.get_lib(), _FRAMEWORK_LIBRARY).stat().st_size),
    )


@functools.cache
def _load() -> Any:
    path = library_path(glue())
    try:
        return tf.load_op_library(str(path))
    except tf.errors.OpError as error:
        raise RuntimeError(
            f"TensorFlow cannot load {path}: {error.message}\nDelete the file to have it rebuilt, "
            "or set BLOCKSPARSE_CACHE_DIR to a directory from which programs may run."
        ) from None


def ops() -> Any:
    """The module of raw ops."""
    with _loading:
        return _load()
