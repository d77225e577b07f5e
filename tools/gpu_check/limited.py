"""Runs a command under a time limit, with its output on the screen and in a log."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from buildtools.places import ROOT
from tools.gpu_check.steps import Command

PASSED, SKIPPED = "passed", "skipped"


def _copy(output: Iterable[bytes], log: Path) -> None:
    with log.open("ab", buffering=0) as file:
        for chunk in output:
            file.write(chunk)
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()


class Running:
    """A command from its start. No process of its group outlives it, which could hold the GPU."""

    def __init__(self, command: Command, log: Path) -> None:
        self.command, self.status, self.seconds = command, SKIPPED, 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._watcher = threading.Thread(target=self._watch, args=(log,), daemon=True)
        _copy([f"== {command.name}\n".encode()], log)
        if command.words is None:
            return
        try:
            self._process = subprocess.Popen(
                [str(word) for word in command.words],
                cwd=ROOT,
                env={**os.environ, **command.environment},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                preexec_fn=os.setpgrp,
            )
        except FileNotFoundError:
            self.status = f"failed: there is no {command.words[0]}"
        else:
            self._watcher.start()

    def _watch(self, log: Path) -> None:
        start, process = time.monotonic(), self._process
        chunks = iter(lambda: os.read(process.stdout.fileno(), 1 << 16), b"")
        copier = threading.Thread(target=_copy, args=(chunks, log), daemon=True)
        copier.start()
        try:
            status = process.wait(self.command.seconds)
            self.status = PASSED if status == 0 else f"failed: exit status {status}"
        except subprocess.TimeoutExpired:
            self.status = f"failed: stopped at its limit of {self.command.seconds:g} s"
        self.kill()
        copier.join(3)  # a process that is stuck in the driver may never close its output
        self.seconds = time.monotonic() - start

    def wait(self) -> None:
        if self._process:
            self._watcher.join()

    def kill(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
