"""Reads kernels out of a compiled file, with NVIDIA's cuobjdump."""

import importlib.metadata
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile


@dataclass(frozen=True, eq=False)
class Code:
    mangled_name: str
    registers: int
    parameters: list[tuple[int, int]]  # the offset and the size of each
    instructions: list[str]
    literals: bytes = b""  # bank 2 of the constants

    @property
    def name(self) -> str:
        found = re.search(r"\d([A-Z][A-Za-z]*)Kernel", self.mangled_name)
        return found[1] if found else self.mangled_name

    @property
    def opcodes(self) -> list[str]:
        return [re.split(r"[. ]", re.sub(r"^@\S+ ", "", x))[0] for x in self.instructions]


def _cuobjdump(*arguments: str | Path, cwd: str | None = None) -> str:
    wheel = importlib.metadata.distribution("nvidia-cuda-cuobjdump")
    tools = str(wheel.locate_file("nvidia/cu13/bin"))
    command = [f"{tools}/cuobjdump", *arguments]
    # It writes a few bytes at a time, which would make a pipe slow.
    with TemporaryFile("w+") as output:
        subprocess.run(command, cwd=cwd, env={"NVDISASM_PATH": tools}, check=True, stdout=output)
        output.seek(0)
        return output.read()


class Binaries:
    """The kernels that an archive or an object file has for one chip."""

    def __init__(self, path: Path, chip: int) -> None:
        self._folder = TemporaryDirectory()
        _cuobjdump("-xelf", "all", path, cwd=self._folder.name)
        self._places = {
            name: (cubin, int(registers))
            for cubin in Path(self._folder.name).glob(f"*.sm_{chip}*.cubin")
            for name, registers in re.findall(
                r"Function (\S+):\s+REG:(\d+)", _cuobjdump("-res-usage", cubin)
            )
        }
        if not self._places:
            raise LookupError(
                f"{path.name} has no code for sm_{chip}. Build with BLOCKSPARSE_CUDA_ARCHS={chip}."
            )

    def read(self, name: str) -> Code:
        cubin, registers = self._places[name]
        sections = dict(re.findall(r"^(\.\S+)\n((?:(?!\.).*\n)*)", _cuobjdump("-elf", cubin), re.M))
        places = re.findall(r"Offset\s*: (0x\w+)\s+Size\s*: (0x\w+)", sections[f".nv.info.{name}"])
        literals = sections.get(f".nv.constant2.{name}", "").split()
        listing = _cuobjdump("-sass", "-fun", name, cubin)
        return Code(
            name,
            registers,
            sorted((int(offset, 16), int(size, 16)) for offset, size in places),
            re.findall(r"^ +/\*[0-9a-f]{4,}\*/ +(.*?) *;", listing, re.M),
            b"".join(int(word, 16).to_bytes(4, "little") for word in literals),
        )
