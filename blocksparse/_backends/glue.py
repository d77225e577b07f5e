"""Compiles the glue between the kernels and the installed framework, once, and caches it."""

import atexit
import hashlib
import logging
import os
import re
import shlex
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from blocksparse import _kernels
from blocksparse._checks import expanded, printable

_NATIVE = Path(_kernels.__file__).parent / "_native"
# Folders so named are deleted, in a directory that may hold a user's own files too.
_WORK_PREFIX = ".blocksparse-partial-"
# Of a 64-bit ELF header: the magic, and the section table's offset, entry size and entries.
_ELF_HEADER = struct.Struct("=4s36xQ10xHH2x")
# In the words of g++, and of clang.
_MISSING_HEADER = re.compile(
    r"fatal error: (?:(\S+\.\w+): No such file|'(\S+\.\w+)' file not found)"
)
_log = logging.getLogger("blocksparse")


@dataclass(frozen=True)
class Glue:
    framework: str  # with its version
    source: str  # under _native
    includes: tuple[str, ...]
    flags: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # the framework's libraries, by SONAME
    build: str = ""  # tells apart builds of one version, whose C++ interfaces may differ

    def file_name(self) -> str:
        """Changes with all that makes a built library stale, and with no path."""
        digest = hashlib.sha256(repr((self.source, self.flags, self.needs, self.build)).encode())
        for path in sorted(path for path in _NATIVE.rglob("*") if path.is_file()):
            digest.update(path.read_bytes())
        return f"blocksparse-{self.framework}-{digest.hexdigest()[:16]}.so"


def cache_directory() -> Path:
    if chosen := os.environ.get("BLOCKSPARSE_CACHE_DIR"):
        return Path(expanded(chosen)).absolute()
    import platformdirs  # late, since the machines that run `make gpu-check` may lack it

    return platformdirs.user_cache_path("blocksparse")


def compilers() -> list[list[str]]:
    """The commands that may build the glue, the preferred one first."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    return [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]


def _compiler(glue: Glue) -> list[str]:
    for command in (candidates := compilers()):
        if shutil.which(command[0]):
            return command
    raise RuntimeError(
        f"blocksparse compiles a small library for {glue.framework} on first use, and found no C++ "
        f"compiler (tried {', '.join(command[0] for command in candidates)}). Install g++ or "
        "clang, or set CXX. Or run `blocksparse build --output DIR` where there is one, with the "
        "same packages, copy DIR here and set BLOCKSPARSE_CACHE_DIR to it."
    )


def _run(glue: Glue, command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        cause = "It needs g++ 10, clang 12 or later, which CXX may name, and free disk space."
        if missing := _MISSING_HEADER.search(done.stderr):
            cause = (
                f"The header {missing[1] or missing[2]} was not found. Install the package that "
                "has it, or add its folder to CPLUS_INCLUDE_PATH."
            )
        raise RuntimeError(
            f"blocksparse could not compile its library for {glue.framework}. {cause}\n"
            f"{shlex.join(command)}\n{done.stderr[-4000:]}"
        )


def _compile(glue: Glue, target: Path) -> None:
    shared = [*_compiler(glue), "-shared", "-fPIC"]
    _log.warning("blocksparse is compiling its library for %s, once.", glue.framework)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=_WORK_PREFIX) as work:
        # Empty stand-ins record the dependencies; linking the real libraries takes seconds.
        stubs = [f"{work}/{name}" for name in glue.needs]
        for name, stub in zip(glue.needs, stubs, strict=True):
            _run(glue, [*shared, "-xc++", os.devnull, f"-Wl,-soname,{name}", "-o", stub])
        built = Path(work) / target.name
        command = [
            *(*shared, "-std=c++17", "-O1", "-DNDEBUG", "-pthread", *glue.flags, f"-I{_NATIVE}"),
            *(f"-isystem{path}" for path in glue.includes),
            *(str(_NATIVE / glue.source), str(_NATIVE / "libkernels.a"), "-o", str(built)),
            *(*map(str, _NATIVE.glob("libcudart_static.a")), "-ldl", "-lrt"),
            *("-fvisibility=hidden", "-Wl,--exclude-libs,ALL", "-Wl,--no-as-needed", *stubs),
        ]
        _run(glue, command)
        with built.open("rb") as file:
            os.fsync(file.fileno())
        built.replace(target)


def _is_whole(library: Path) -> bool:
    """Loading a truncated library kills the process. Linkers put the section table last."""
    try:
        with library.open("rb") as file:
            magic, offset, entry_size, entries = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
            size = os.fstat(file.fileno()).st_size
    except (FileNotFoundError, struct.error):
        return False
    return magic == b"\x7fELF" and offset + entry_size * entries <= size


def build_in(glue: Glue, directory: Path) -> Path:
    """The library's path in `directory`. It appears there whole or not at all."""
    target = directory / glue.file_name()
    if not _is_whole(target):
        if target.exists():
            _log.warning("%s is truncated or damaged, so it is built again.", printable(target))
        with FileLock(directory / ".lock"):
            for abandoned in directory.glob(f"{_WORK_PREFIX}*"):
                shutil.rmtree(abandoned)
            if not _is_whole(target):
                _compile(glue, target)
    return target


def library_path(glue: Glue) -> Path:
    try:
        return build_in(glue, cache_directory())
    except OSError as error:
        advice = (
            f"blocksparse cannot write its cache ({error}). "
            "Set BLOCKSPARSE_CACHE_DIR to a writable directory."
        )
    _log.warning("%s Until then, every process compiles for some seconds.", advice)
    try:
        directory = tempfile.mkdtemp(prefix="blocksparse-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        return build_in(glue, Path(directory))
    except OSError as error:
        raise RuntimeError(advice) from error
