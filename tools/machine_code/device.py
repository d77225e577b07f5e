"""Runs each launch on the interpreter, and keeps its counts."""

import functools
from pathlib import Path
from typing import Any

from tools.machine_code.binaries import Binaries, Code
from tools.machine_code.build import interpreter
from tools.machine_code.launches import Launch


class Device:
    def __init__(self, binary: Path, chip: int = 90) -> None:
        self.chip = chip
        self.code = functools.cache(Binaries(binary, chip).read)
        self._decoded = functools.cache(self._decode)
        self._launches: list[Launch] = []

    def _decode(self, code: Code) -> Any:
        return interpreter().Kernel(self.chip, code.instructions, code.parameters, code.literals)

    def serve_the_runtime(self) -> None:
        """From here on, the launches of `build.kernels()` come here."""
        interpreter().configure(
            self.chip, lambda name, *others: self.launch(self.code(name), *others)
        )

    def launch(self, code: Code, shape: Any, arguments: int) -> None:
        """`arguments` is the address of an array of pointers, as for cudaLaunchKernel."""
        try:
            counts = self._decoded(code).launch(shape, arguments)
        except interpreter().Fault as fault:
            raise interpreter().Fault(f"{code.name}, {fault}") from None
        self._launches.append(Launch(code, self.chip, shape.threads, shape.shared_bytes, *counts))

    def take_launches(self) -> list[Launch]:
        launches, self._launches = self._launches, []
        return launches
