"""Compiles the kernels of this folder for sm_90a, and runs them on arrays."""

import dataclasses
import re
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from tools.harness import processes
from tools.machine_code.build import interpreter
from tools.machine_code.device import Device

SHARED_BYTES = 24 << 10


def device_with(toolkit, source, *flags):
    command = [str(toolkit.nvcc), "-std=c++17", "-gencode=arch=compute_90a,code=sm_90a", *flags]
    with NamedTemporaryFile(suffix=".o") as compiled:
        processes.run(*command, "-c", Path(__file__).parent / source, "-o", compiled.name)
        return Device(Path(compiled.name))


def run(device, code, inputs, shape, threads=128):
    """The kernel's last argument is its float32 output, which starts as NaN."""
    machine, output = interpreter(), np.full(shape, np.nan, np.float32)
    addresses = [machine.allocate(name, x.tobytes(), False) for name, x in inputs.items()]
    addresses.append(machine.allocate("output", output.tobytes(), True))
    values = np.array(addresses, np.uint64)
    pointers = values.ctypes.data + 8 * np.arange(len(values))
    device.launch(code, machine.LaunchShape(1, threads, SHARED_BYTES), pointers.ctypes.data)
    return np.frombuffer(machine.read(addresses[-1], output.nbytes), np.float32).reshape(shape)


def product(device, code, columns=16, dtype="float16"):
    """What a kernel makes of a [64, 64] and b [columns, 64], and a b^T in float64."""
    random = np.random.default_rng(0)
    a, b = (random.normal(size=(rows, 64)).astype(dtype) for rows in (64, columns))
    return run(device, code, {"a": a, "b": b}, (64, columns)), a.astype(float) @ b.astype(float).T


def edited(code, pattern, replacement):
    """As a compiler that went wrong would have made it."""
    instructions = [re.sub(pattern, replacement, text) for text in code.instructions]
    assert instructions != code.instructions
    return dataclasses.replace(code, instructions=instructions)
