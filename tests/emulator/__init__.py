"""Runs the CUDA kernels and their launch code on the CPU. docs/cuda.md says what that shows."""

import contextlib
import functools
import importlib.util

from blocksparse import _arrays
from tests.emulator.build import build


@functools.cache
def _module(name):
    spec = importlib.util.spec_from_file_location(f"emulated.{name}", build())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def kernels():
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
    """A raw op on arrays, as `blocksparse._arrays.run`."""
    with configured(**settings):
        return _arrays.run(op, inputs, attributes, kernels=kernels())


def count(op, inputs, attributes, **settings):
    controls().take_counters()
    run(op, inputs, attributes, **settings)
    return controls().take_counters()
