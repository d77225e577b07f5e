"""Compiles files side by side, and only those whose command or inputs have changed."""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Unit(NamedTuple):
    source: Path
    command: Sequence[str]


def _run(command: Sequence[str | Path]) -> str:
    """Shows what the command says if that holds a warning or an error, and returns it."""
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except FileNotFoundError:
        sys.exit(f"blocksparse needs '{command[0]}' to build. Install g++ or clang, or set CXX.")
    if done.returncode != 0 or "warning" in done.stdout:
        print(done.stdout, file=sys.stderr)
    if done.returncode != 0:
        advice = "\nBLOCKSPARSE_CUDA=0 builds without CUDA." if "nvcc" in str(command[0]) else ""
        sys.exit(f"This command failed: {shlex.join(map(str, command))}{advice}")
    return done.stdout


def _is_newer(target: Path, inputs: Iterable[Path]) -> bool:
    try:
        return all(path.stat().st_mtime_ns <= target.stat().st_mtime_ns for path in inputs)
    except FileNotFoundError:
        return False


def _dependencies(depfile: Path) -> list[Path]:
    rule = depfile.read_text().replace("\\\n", " ").split(": ", 1)[1]
    return [Path(re.sub(r"\\(.)", r"\1", word)) for word in re.findall(r"(?:\\.|\S)+", rule)]


def _digest(words: Iterable[object]) -> str:
    return hashlib.sha256("\0".join(map(str, words)).encode()).hexdigest()[:10]


@contextlib.contextmanager
def alone_in(directory: Path) -> Iterator[None]:
    """Processes that build the same files take turns, and the later ones find them made."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _compile(unit: Unit, directory: Path) -> Path:
    # The command is part of the name, so that other flags mean another file.
    target = directory / f"{unit.source.stem}-{_digest([unit.source, *unit.command])}.o"
    depfile, partial = target.with_suffix(".d"), target.with_suffix(".partial.o")
    if not (target.exists() and depfile.exists() and _is_newer(target, _dependencies(depfile))):
        print(f"compiling {unit.source.parent.name}/{unit.source.name}", flush=True)
        target.unlink(missing_ok=True)
        log = _run([*unit.command, "-MMD", "-MF", depfile, "-c", unit.source, "-o", partial])
        target.with_suffix(".log").write_text(log)
        partial.replace(target)
    return target


def compile_all(units: Sequence[Unit], directory: Path) -> list[Path]:
    """The object files. Beside each, a `.log` keeps what its compiler said."""
    with alone_in(directory), ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(lambda unit: _compile(unit, directory), units))


def combine(
    name: str, before: Sequence[str], inputs: Sequence[Path], after: Sequence[str] = ()
) -> Path:
    """Runs `before output inputs after`, a linker or an archiver, beside the first input."""
    target = inputs[0].parent / _digest([*before, *inputs, *after]) / name
    with alone_in(target.parent):
        if not _is_newer(target, inputs):
            partial = target.with_suffix(".partial")
            partial.unlink(missing_ok=True)
            _run([*before, partial, *inputs, *after])
            partial.replace(target)
    return target
