"""Times each case in all the frameworks' processes, having checked that the routes agree."""

import contextlib
import functools
import multiprocessing
from collections.abc import Collection, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor

import numpy as np

from bench.cpu.routes import report, worker
from bench.cpu.routes.features import DECODING, FEATURES, FORWARD, SHAPES, TRAINING, Case
from bench.harness.agreement import check_agreement
from blocksparse._measure.timing import median_of_samples
from tools.harness.report import Tables

ROUTES = {
    "PyTorch eager": "torch",
    "PyTorch compiled": "torch",
    "JAX eager": "jax",
    "JAX jit": "jax",
    "TF eager": "tensorflow",
    "TF graph": "tensorflow",
    "TF XLA": "tensorflow",
    "Keras PyTorch eager": "torch",
    "Keras JAX jit": "jax",
    "Keras TF eager": "tensorflow",
    "Keras TF graph": "tensorflow",
    "Transformers": "torch",
}
STEPS = FORWARD, TRAINING, DECODING
_TOLERANCES = {"float32": 2e-5, "bfloat16": 1.5e-2}
_ROUNDS = {"small": 3, "large": 5}
_DENSE_ROUNDS = {"small": 3, "large": 1}  # a large dense step takes up to seconds


def _check(case: Case, samples: Mapping[worker.Name, list[np.ndarray]]) -> None:
    tolerance = _TOLERANCES[FEATURES[case.feature].dtype]
    if case.feature == "dropout":  # the models draw their own seeds; it enlarges results by 5%
        samples = {name: [abs(x).mean() for x in own] for name, own in samples.items()}
        tolerance = 0.025
    check_agreement({f"{name} at {case}": x.copy for (name, _), x in samples.items()}, tolerance)


def _seconds(
    processes: Mapping[str, Executor], case: Case, routes: Collection[str], is_dense: bool
) -> dict[str, float]:
    """Of each route that has the feature."""
    pending = [
        process.submit(worker.prepare, case, [x for x in routes if ROUTES[x] == own], is_dense)
        for own, process in processes.items()
    ]
    samples = {name: x for each in pending for name, x in each.result().items()}
    if samples and not is_dense:
        _check(case, samples)

    def sample(name: worker.Name, repeats: int) -> float:
        return processes[ROUTES[name[0]]].submit(worker.sample, name, repeats).result()

    samplers = {name: functools.partial(sample, name) for name in samples}
    seconds = median_of_samples(samplers, (_DENSE_ROUNDS if is_dense else _ROUNDS)[case.size])
    times = {route: [x for name, x in seconds.items() if name[0] == route] for route in routes}
    return {route: min(own) for route, own in times.items() if own}


def measure(
    features: Collection[str] = FEATURES,
    routes: Collection[str] = ROUTES,
    sizes: Collection[str] = SHAPES,
    steps: Collection[str] = STEPS,
    with_dense: bool = True,
) -> Tables:
    cases = [
        Case(feature, step, size)
        for size in sizes
        for step in steps
        for feature in features
        if step in FEATURES[feature].steps
    ]
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            framework: stack.enter_context(
                ProcessPoolExecutor(1, spawn, worker.start, (framework,))
            )
            for framework in dict.fromkeys(ROUTES[x] for x in routes)
        }
        ours = {case: _seconds(processes, case, routes, False) for case in cases}
        plain = dict.fromkeys(report.plain_case(case) for case in cases if with_dense)
        dense = {case: _seconds(processes, case, routes, True) for case in plain}
    return report.tables(ours, dense)
