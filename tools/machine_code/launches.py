"""What the warps of one launch have issued."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tools.machine_code.binaries import Code

# Counts are given for each m16n8k16's worth of work.
UNIT_FLOPS = 4096
_SHARED_KB = {80: 164, 90: 228}


@dataclass(frozen=True)
class Launch:
    """A warp's *loop* is all that it issues from its first matrix instruction to its last."""

    code: Code
    chip: int
    threads: int
    shared_bytes: int
    in_loop: Sequence[int]  # for each instruction
    outside: Sequence[int]
    matrix_flops: int

    @property
    def issued(self) -> int:
        return sum(self.in_loop) + sum(self.outside)

    @property
    def matrix_opcodes(self) -> list[str]:
        return sorted({opcode for opcode in self.code.opcodes if opcode.endswith("MMA")})

    @property
    def resident_warps(self) -> int:
        """On one multiprocessor. Registers come in eights, and each thread block costs a KB."""
        by_registers = 2**16 // (-(-self.code.registers // 8) * 8 * self.threads)
        by_memory = _SHARED_KB[self.chip] * 1024 // (self.shared_bytes + 1024)
        return min(by_registers, by_memory, 2048 // self.threads, 32) * self.threads // 32

    def mix(self, counts: Sequence[int]) -> Counter[str]:
        """`in_loop` or `outside`, by opcode."""
        mix = Counter[str]()
        for opcode, count in zip(self.code.opcodes, counts, strict=True):
            mix[opcode] += count
        return +mix
