"""Runs cases on either kind of kernel."""

import functools
from collections.abc import Mapping

from tools.machine_code.build import kernels
from tools.machine_code.device import Device
from tools.machine_code.targets import Case, Result

KINDS = ("mma", "hopper")  # with the Hopper kernels forbidden, and allowed


class Runner:
    def __init__(self, device: Device, cases: Mapping[str, Case]) -> None:
        self._device, self._cases = device, cases
        self.results = functools.cache(self._results)
        device.serve_the_runtime()

    def _results(self, name: str, kind: str) -> list[Result]:
        case = self._cases[name]
        on_hopper = case.on_hopper if kind == "hopper" else None
        budgets = {**case.budgets, **(on_hopper or {})}
        if case.relative_to:
            factor, other = case.relative_to
            budgets = {x.step.name: factor * x.cost for x in self.results(other, kind)}
        kernels().allow_hopper_kernels(kind == "hopper")
        self._device.take_launches()  # those of a case that ended in a fault
        return [
            Result(
                step, self._device.take_launches(), budgets.get(step.name), on_hopper is not None
            )
            for step in case.workload()
        ]
