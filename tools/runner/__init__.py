"""Builds runner.cc with the kernels, and talks to it."""

import contextlib
import json
import math
import subprocess

import numpy as np

from blocksparse._backends.ops import OPS
from buildtools.cmake import built
from tools.cases.strides import memory_of


def build(target="runner", **environment):
    with built(target, **environment) as folder:
        return folder / "tools" / target


class Runner:
    def __init__(self, process):
        self.process = process
        self.instruction_sets = self._line().split()

    def _line(self):
        line = self.process.stdout.readline().decode()
        assert line, f"the runner ended with status {self.process.wait()}"
        return line

    def __call__(self, op, inputs, attributes, isa=None, threads=2):
        send = self.process.stdin.write
        words = [op, isa or self.instruction_sets[-1], threads, len(attributes)]
        words += [f"{name} {type(x).__name__} {x}" for name, x in attributes.items()]
        send(" ".join(map(str, [*words, len(inputs), ""])).encode())
        for name, x in inputs.items():
            in_place = name in OPS[op].strided_inputs and not x.flags.c_contiguous
            memory, strides = memory_of(x) if in_place and x.size else (x, [])
            words = [name, x.dtype.name, x.ndim, *x.shape, len(strides), *strides, memory.size]
            send(" ".join(map(str, words)).encode() + b"\n" + memory.tobytes())
        send(b"\n")
        self.process.stdin.flush()
        if (answer := self._line()).startswith("refused"):
            raise ValueError(answer)
        return [self._array() for _ in range(int(answer))]

    def _array(self):
        name, text = self._line().split(maxsplit=1)
        dtype, shape = np.dtype(name), json.loads(text)
        return np.frombuffer(
            self.process.stdout.read(math.prod(shape) * dtype.itemsize), dtype
        ).reshape(shape)


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Runner(process)
    assert process.returncode == 0
