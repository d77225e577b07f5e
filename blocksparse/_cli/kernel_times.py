"""Times each kernel alone, on the CPU or on a GPU."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

from blocksparse import _kernels
from blocksparse._backends import numpy as numpy_backend
from blocksparse._layout import Layout
from blocksparse._measure.comparison import Problem
from blocksparse._measure.kernel_calls import KernelCall, attention_calls, chain_calls
from blocksparse._measure.timing import median_seconds

# Makes a call ready to run; and waits for the device.
_Backend = tuple[Callable[[KernelCall], Callable[[], object]], Callable[[], object]]


def _through_torch(device: str) -> _Backend:
    import torch

    from blocksparse._backends.torch import calls

    def prepare(call: KernelCall) -> Callable[[], object]:
        inputs = {name: calls.from_numpy(x, device) for name, x in call.inputs.items()}
        return partial(calls.run, call.op, inputs, call.attributes)

    return prepare, getattr(torch, device).synchronize


def _through_tensorflow(device: str) -> _Backend:
    from blocksparse._backends.tensorflow import calls  # first, for its error

    import tensorflow as tf  # isort: skip

    if not tf.config.list_logical_devices(device):
        raise ValueError("--device: neither PyTorch nor TensorFlow sees a GPU")

    def prepare(call: KernelCall) -> Callable[[], object]:
        inputs = {name: tf.identity(x) for name, x in call.inputs.items()}
        return partial(calls.call, call.op, inputs, call.attributes)

    return prepare, tf.test.experimental.sync_devices


def backend_on(device: str) -> _Backend:
    """A GPU's memory comes from a framework."""
    if device == "cpu":
        return lambda call: partial(numpy_backend.run, *call[:3]), lambda: None
    if obstacle := _kernels.cuda_obstacle():
        raise ValueError(f"--device {device}: {obstacle}")
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return _through_torch("cuda")
    return _through_tensorflow("GPU")


def measure(backend: _Backend, layout: Layout, problem: Problem) -> dict[str, dict[str, Any]]:
    (prepare, wait), (batch, heads, kv_heads, head_size, dtype) = backend, problem
    calls = chain_calls(layout, batch, heads, head_size, dtype)
    calls |= attention_calls(layout, batch, heads, kv_heads, head_size, dtype)
    seconds = median_seconds({name: prepare(call) for name, call in calls.items()}, wait=wait)
    return {
        name: {"ms": 1e3 * seconds[name], "rate": call.rate(seconds[name]), "unit": call.unit}
        for name, call in calls.items()
    }
