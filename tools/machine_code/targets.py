"""What a case must meet, and the judgement of each of its steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tools.machine_code.launches import UNIT_FLOPS, Launch

Budgets = Mapping[str, float]  # the greatest cost, by the name of a step


class Step(NamedTuple):
    name: str
    useful_flops: int
    error: float
    tolerance: float


@dataclass(frozen=True)
class Case:
    workload: Callable[[], Iterator[Step]]
    budgets: Budgets = field(default_factory=dict)
    # Where the Hopper kernels must take the case once they are allowed: any tighter budgets.
    on_hopper: Budgets | None = None
    # A factor and another case, whose costs on the same kind of kernel then give the budgets.
    relative_to: tuple[float, str] | None = None


@dataclass(frozen=True)
class Result:
    step: Step
    launches: Sequence[Launch]
    budget: float | None = None
    needs_hopper: bool = False

    @property
    def cost(self) -> float:
        """All instructions that were issued, for each unit of useful work."""
        return sum(x.issued for x in self.launches) * UNIT_FLOPS / self.step.useful_flops

    def misses(self) -> Iterator[str]:
        if not self.launches:
            yield "no kernel was launched"
        if not self.step.error <= self.step.tolerance:
            yield f"the error is over {self.step.tolerance:g}"
        if self.budget is not None and self.cost > self.budget:
            yield "the cost is over its budget"
        if self.needs_hopper:
            yield from self._misses_of_hopper()

    def _misses_of_hopper(self) -> Iterator[str]:
        if {opcode for x in self.launches for opcode in x.matrix_opcodes} != {"HGMMA"}:
            yield "not all matrix work is HGMMA"
        for launch in self.launches:
            code = launch.code
            if "HGMMA" not in launch.matrix_opcodes:
                continue
            if launch.mix(launch.in_loop)["LDSM"]:
                yield f"{code.name} has LDSM in its loop"
            if {"LDL", "STL"} & set(code.opcodes):
                yield f"{code.name} spills"
            # Where ptxas serialises a kernel, each HGMMA ends a group of its own.
            if all(x.endswith("gsb0") for x in code.instructions if "HGMMA" in x):
                yield f"{code.name} is serialised"
