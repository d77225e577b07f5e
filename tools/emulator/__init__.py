"""Runs the CUDA kernels and their launch code on the CPU. docs/testing.md says what that shows."""

import contextlib
import functools
import importlib.util

import numpy as np

from blocksparse._backends import numpy as numpy_backend
from tools.emulator.build import build


@functools.cache
def _module(name):
    spec = importlib.util.spec_from_file_location(f"emulated.{name}", build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def kernels():
    """With `wgmma` where it suits, unless the setting `compute_capability` says another chip."""
    _module("_kernels").allow_hopper_kernels(True)
    return _module("_kernels")


def controls():
    return _module("_emulator")


@contextlib.contextmanager
def configured(**settings):
    chosen = controls().Settings()
    for name, value in settings.items():
        setattr(chosen, name, value)
    controls().configure(chosen)
    try:
        yield
    finally:
        controls().configure(controls().Settings())


def run(op, inputs, attributes, **settings):
    """A raw op on arrays, as `blocksparse._backends.numpy.run`."""
    with configured(**settings):
        return numpy_backend.run(op, inputs, attributes, kernels=kernels())


def run_misaligned(op, inputs, attributes):
    """The same, with each input one element past a 16-byte boundary."""

    def shifted(x):
        return np.append(np.zeros(1, x.dtype), x)[1:].reshape(x.shape)

    return run(op, {name: shifted(x) for name, x in inputs.items()}, attributes)


def count(op, inputs, attributes, **settings):
    controls().take_counters()
    run(op, inputs, attributes, **settings)
    return controls().take_counters()
