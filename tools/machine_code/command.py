"""Runs the CUDA kernels' machine code without a GPU, checks its results and counts its
instructions. The exit status is 1 if there is a fault, a wrong result or a missed target."""

import argparse
from collections.abc import Mapping, Sequence

from tools.machine_code import report
from tools.machine_code.build import archive, interpreter
from tools.machine_code.device import Device
from tools.machine_code.runner import KINDS, Runner
from tools.machine_code.targets import Case


def _options(arguments: Sequence[str], cases: Mapping[str, Case]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tools.machine_code", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(cases)}; by default, all")
    parser.add_argument("--arch", type=int, choices=[80, 90], default=90)
    parser.add_argument("--kind", choices=KINDS, help="forbid or allow the Hopper kernels")
    parser.add_argument("--mix", action="store_true", help="print each kernel's opcodes by cost")
    parser.add_argument("--listing", action="store_true", help="print each instruction's count")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.cases if name not in cases]:
        parser.error(f"there is no case {unknown[0]}. Choose from {', '.join(cases)}.")
    if options.kind == "hopper" and options.arch != 90:
        parser.error("--kind hopper needs --arch 90")
    return options


def _holds(runner: Runner, name: str, kind: str, options: argparse.Namespace) -> bool:
    print(f"{name}, {kind}", flush=True)
    try:
        results = runner.results(name, kind)
    except interpreter().Fault as fault:
        print(f"  FAULT: {fault}")
        return False
    for result in results:
        print(*report.lines(result, options.mix, options.listing), sep="\n")
    return bool(results) and not any(miss for result in results for miss in result.misses())


def main(arguments: Sequence[str], cases: Mapping[str, Case]) -> int:
    options = _options(arguments, cases)
    kinds = [options.kind] if options.kind else KINDS if options.arch == 90 else ["mma"]
    try:
        runner = Runner(Device(archive(), options.arch), cases)
    except LookupError as error:
        raise SystemExit(error) from None
    runs = [(name, kind) for name in options.cases or cases for kind in kinds]
    failed = [f"{name} ({kind})" for name, kind in runs if not _holds(runner, name, kind, options)]
    print(f"targets missed: {', '.join(failed)}" if failed else "all targets met")
    return 1 if failed else 0
