"""The library that is compiled for the installed JAX: its handlers, and what they need."""

import ctypes
import functools

import jax
import jaxlib

from blocksparse import _kernels
from blocksparse._backends.glue import Glue, library_path
from blocksparse._backends.jax import private
from blocksparse._backends.jax.call import Arrays, Call, views

TARGET = "blocksparse"
TARGET_IN_GRAPH = "blocksparse_in_graph"  # its last result is its workspace


def glue() -> Glue:
    return Glue(f"jaxlib-{jaxlib.__version__}", "ops/xla/jax_library.cc", (jax.ffi.include_dir(),))


@functools.cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path(glue())))
    library.blocksparse_workspace_in_a_graph.restype = ctypes.c_int64
    for target, platform, handler in (
        (TARGET, "cpu", library.blocksparse_on_cpu),
        (TARGET, "CUDA", library.blocksparse_on_gpu),
        (TARGET_IN_GRAPH, "CUDA", library.blocksparse_in_graph),
    ):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform=platform)
    private.allow_export(TARGET)  # the call is a stored format
    return library


def workspace_in_a_graph(call: Call, inputs: Arrays) -> int:
    """In bytes, on this process's GPUs. 0 if the call cannot be part of a CUDA graph there."""
    attributes = dict(call.attributes)
    words = [call.op, *(attributes[name] for name in call.described.attributes)]
    for name, (dtype, shape, _) in views(inputs).items():
        words += [name, dtype, len(shape), *shape]
    description = " ".join(map(str, words)).encode()
    return load().blocksparse_workspace_in_a_graph(description, call.allow_tf32)


@functools.cache
def workspace_rules() -> tuple[str, str]:
    """Changes with the kernels, and with whether they can run. JAX's own key has the GPU."""
    return glue().file_name(), _kernels.cuda_obstacle()
