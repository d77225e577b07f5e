"""Compiles and tunes FlexAttention for the leading cases, side by side, into PyTorch's cache.

It imports nothing of blocksparse, so that it can run while that is being built.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from bench.gpu.cases import AIMED, COMMON, Case
from bench.gpu.rules import RULES

_COMPILERS = 4  # in each process


def take_turns_to_tune(lock: AbstractContextManager[Any]) -> None:
    """Tuning times kernels, and two processes that did so at once would choose badly."""
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmark = benchmarker.benchmark_gpu

    def alone(*arguments: Any, **options: Any) -> Any:
        with lock:
            return benchmark(*arguments, **options)

    benchmarker.benchmark_gpu = alone


def _compile(case: Case, block: tuple[int, int]) -> None:
    # Imported here, so that the first process does not spend seconds on PyTorch too.
    import torch

    from bench.gpu import flex
    from bench.gpu.problem import Problem

    start, problem = time.monotonic(), Problem(case, RULES[case.workload])
    *inputs, d_out = flex.tensors(problem)
    out = flex.attention(problem, block)(*(x.requires_grad_(not case.decoding) for x in inputs))
    if not case.decoding:
        torch.autograd.grad(out, inputs, d_out)
    torch.cuda.empty_cache()
    print(f"FlexAttention took {time.monotonic() - start:.0f} s for {case.name} at {block}.")


def main() -> None:
    os.nice(10)  # the build goes first
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(_COMPILERS)
    context = multiprocessing.get_context("spawn")
    cells = [(case, block) for case in (*AIMED, *COMMON) for block in case.flex_blocks]
    # Much of a compilation runs on one core.
    processes = min(len(cells), max(1, len(os.sched_getaffinity(0)) // 2))
    with ProcessPoolExecutor(processes, context, take_turns_to_tune, (context.RLock(),)) as pool:
        jobs = {
            f"{case.name} at {block}": pool.submit(_compile, case, block) for case, block in cells
        }
        errors = [
            f"{name}: {job.exception()!r:.500}" for name, job in jobs.items() if job.exception()
        ]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
