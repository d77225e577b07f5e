"""What runs in a framework's process. It keeps the steps of one case at a time."""

import ctypes
import importlib
import os
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import numpy as np

from bench.cpu.routes import route
from bench.cpu.routes.features import TRAINING, Case, Problem
from blocksparse._measure.steps.interface import heads_first
from blocksparse._measure.timing import sample_seconds

Name = tuple[str, int]  # a route, and the number of one of its calls
_SAMPLED = 8  # of the columns of each head's results, which are compared with the other routes'

_here: ModuleType
_runs: dict[Name, Callable[[], Any]] = {}


def _keep_freed_memory() -> None:
    """Whether glibc hands a step's memory back, to fault it in again, depends on earlier cases."""
    m_trim_threshold, m_mmap_max, m_arena_max = -1, -4, -8
    for option, value in (m_trim_threshold, -1), (m_mmap_max, 0), (m_arena_max, 1):
        ctypes.CDLL(None).mallopt(option, value)


def start(framework: str) -> None:
    global _here
    _keep_freed_memory()
    os.environ["KERAS_BACKEND"] = framework
    _here = importlib.import_module(f"bench.cpu.routes.in_{framework}")


def _sampled(results: Any, problem: Problem) -> list[np.ndarray]:
    def sample(x: Any) -> np.ndarray:
        some = x[..., :_SAMPLED].float() if hasattr(x, "is_cuda") else x
        return np.asarray(some)[..., :_SAMPLED].astype(np.float32) * problem.real_queries

    return [*map(sample, results if isinstance(results, list) else [results])]


def prepare(case: Case, routes: Collection[str], is_dense: bool) -> dict[Name, list[np.ndarray]]:
    """Makes the routes' steps, and gives a sample of what each computes at its first run."""
    _runs.clear()
    problem, tensors_of = Problem(case), _here.FRAMEWORK.tensors
    arrays, samples = problem.arrays(), {}
    inputs = tensors_of(arrays)
    with_heads_first = tensors_of(heads_first(arrays)) if is_dense else ()
    for name in routes:
        own = _here.ROUTES[name]
        for number, call in enumerate(own.dense(problem) if is_dense else [own.ours(problem)]):
            if call is None:
                continue
            given = with_heads_first if call.has_heads_first else inputs
            steps = route.steps(own, call, given, tensors_of)
            run = _runs[name, number] = steps.training if case.step == TRAINING else steps.forward
            results = run()
            samples[name, number] = [] if is_dense else _sampled(results, problem)
    return samples


def sample(name: Name, repeats: int) -> float:
    return sample_seconds(_runs[name], repeats)
