"""The lines that the tool prints."""

import textwrap
from collections.abc import Iterator

from tools.machine_code.launches import UNIT_FLOPS, Launch
from tools.machine_code.targets import Result

_INSTRUCTION_BYTES = 16


def _summary(launch: Launch) -> str:
    opcodes = "+".join(launch.matrix_opcodes) or "-"
    line = (
        f"    {launch.code.name:16} {opcodes:6} {launch.code.registers:3} registers, "
        f"{launch.resident_warps:2} warps/SM"
    )
    if not launch.matrix_flops:
        return line
    mix, units = launch.mix(launch.in_loop), launch.matrix_flops / UNIT_FLOPS
    return (
        f"{line}; per MMA in the loop: {mix.total() / units:.2f} instructions, "
        f"{mix['LDSM'] / units:.2f} LDSM, {mix['LDG'] / units:.2f} LDG"
    )


def _mixes(launch: Launch, useful_flops: int) -> Iterator[str]:
    """As shares of the step's cost."""
    share = UNIT_FLOPS / useful_flops
    for place, counts in (("in the loop", launch.in_loop), ("outside", launch.outside)):
        mix = launch.mix(counts)
        parts = ", ".join(f"{opcode}={count * share:.3f}" for opcode, count in mix.most_common())
        text = f"{place}: {mix.total()} instructions, cost {mix.total() * share:.2f}: {parts}"
        if mix:
            yield from textwrap.wrap(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 8)


def _listing(launch: Launch) -> Iterator[str]:
    yield f"      {'address':>7} {'in loop':>8} {'outside':>8}"
    for at, text in enumerate(launch.code.instructions):
        in_loop, outside = launch.in_loop[at], launch.outside[at]
        if in_loop or outside:
            yield f"      {at * _INSTRUCTION_BYTES:7x} {in_loop:8} {outside:8}  {text}"


def lines(result: Result, with_mix: bool = False, with_listing: bool = False) -> Iterator[str]:
    step, budget = result.step, "" if result.budget is None else f" of at most {result.budget:.3g}"
    yield f"  {step.name}: cost {result.cost:.2f}{budget}, error {step.error:.1e}"
    for launch in result.launches:
        yield _summary(launch)
        if with_mix:
            yield from _mixes(launch, step.useful_flops)
        if with_listing:
            yield from _listing(launch)
    for miss in result.misses():
        yield f"    MISSED: {miss}"
