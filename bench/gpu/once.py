"""Launches the main kernels once each, for a profiler."""

from bench.gpu import chain, contenders
from bench.gpu.cases import AIMED, CASES
from bench.gpu.fused import whole_step
from bench.gpu.layouts import problem_of


def main() -> None:
    for case in AIMED:
        with contenders.ours(problem_of(case)) as contender:
            whole_step(contender, case)
    (fixed,) = (case for case in CASES if case.name == "fixed")
    for call in chain.kernel_calls(fixed).values():
        chain.on_device(call, fixed.batch)()


if __name__ == "__main__":
    main()
