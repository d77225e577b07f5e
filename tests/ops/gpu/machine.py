"""Sets up the mocks of a GPU. They last as long as their process, so each test starts its own."""

import ctypes
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

from blocksparse._backends import glue as _glue

MOCKS = Path(__file__).with_name("mocks")
XLA_STREAM = 77


def _build(name, glue, *flags):
    """With the headers of the framework that `glue` is for."""
    glue = replace(glue, source=str(MOCKS / name), flags=(*glue.flags, *flags))
    return _glue.build_in(glue, Path(os.environ["MOCK_DIRECTORY"]))


def build_driver():
    from blocksparse._backends.tensorflow import library

    return _build("driver.cc", replace(library.glue(), needs=()), "-Wl,-soname,libcuda.so.1")


def driver_variable(name, kind=ctypes.c_int):
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), name)


def build_xla(glue):
    return _build("xla.cc", glue, f"-DMOCK_STREAM={XLA_STREAM}")


def plug_a_gpu_into_tensorflow():
    from tensorflow.python.framework.load_library import load_pluggable_device_library

    from blocksparse._backends.tensorflow import library

    load_pluggable_device_library(str(_build("device.cc", library.glue())))


def show_keras_a_gpu():
    import tensorflow as tf

    # Keras turns XLA on when it sees one.
    devices = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    mock.patch("tensorflow.config.list_physical_devices", return_value=devices).start()


def send_jax_to_the_gpu_handler():
    import jax

    from blocksparse._backends.jax import library

    with mock.patch("jax.ffi.register_ffi_target") as register:
        library.load()
    capsules = dict(x.args for x in register.mock_calls if x.kwargs["platform"] == "CUDA")
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    xla = ctypes.CDLL(build_xla(library.glue()))
    for name, keep, call in [
        (library.TARGET, xla.set_cuda_handler, xla.call_cuda_handler),
        (library.TARGET_IN_GRAPH, xla.set_graph_handler, xla.call_graph_handler),
    ]:
        handler = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsules[name], None)
        keep(ctypes.c_void_p(handler))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(call), platform="cpu")
    driver_variable("is_in_use").value = 1
    mock.patch("blocksparse._backends.jax.primitive._is_for_own_gpus", return_value=True).start()


def pretend_that_torch_has_a_gpu():
    """Only as far as moving tensors there and back."""
    import torch

    class OnGpu(torch.Tensor):
        device = torch.device("cuda", 1)
        data_ptr = None

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def to(tensor, device):
        return tensor.as_subclass(OnGpu if torch.device(device) == OnGpu.device else torch.Tensor)

    mock.patch("torch.Tensor.to", to).start()
    return OnGpu.device
