"""Times layouts of one pattern against dense attention, in one framework and in turn."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy "bfloat16")
import numpy as np

from blocksparse._measure import memory
from blocksparse._measure.steps.interface import Arrays, Framework, Sparse, Steps
from blocksparse._measure.timing import median_seconds
from blocksparse._structure.causal import looks_ahead
from blocksparse._structure.passes import Pass
from blocksparse._structure.structure import Structure

_TRIAL_ON_CPU, _TRIAL_ON_GPU = 512, 8192  # tokens of the short run that foretells dense's time
_HOPELESS = 2  # a form of dense that is this many times slower in the trial is dropped
_PATIENCE = 60  # seconds for one dense training step
_SCORE_COPIES, _TENSOR_COPIES = 4, 3  # that a dense training step holds at once


class Problem(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    head_size: int
    dtype: str


class Cost(NamedTuple):
    forward: float  # seconds
    training: float | None  # not for decoding
    peak_bytes: int | None  # of the later of the two, with its inputs


class Dense(NamedTuple):
    forms: tuple[str, str]  # the fastest for a forward call, and for a training step
    causal: bool
    cost: Cost


class Comparison(NamedTuple):
    sparse: list[Cost]  # for each layout
    dense: Dense | None
    note: str | None  # why dense attention was not timed


class _NotTimedError(Exception):
    pass


def within_causal(structure: Structure) -> bool:
    """Whether no query sees a later key."""
    return not looks_ahead(Pass(structure, None))


def random_arrays(problem: Problem, q_len: int, k_len: int) -> Arrays:
    rng, queries, keys = np.random.default_rng(0), (q_len, problem.heads), (k_len, problem.kv_heads)
    shapes = [(problem.batch, *axes, problem.head_size) for axes in (queries, keys, keys, queries)]
    return [rng.standard_normal(shape, np.float32).astype(problem.dtype) for shape in shapes]


def _seconds(
    framework: Framework, contenders: Mapping[Hashable, Steps], count: int, rounds: int
) -> dict[Hashable, np.ndarray]:
    """Of each one's forward call and, if `count` is 2, its training step."""
    runs = {(name, n): steps[n] for name, steps in contenders.items() for n in range(count)}
    seconds = median_seconds(runs, rounds, framework.wait)
    return {name: np.array([seconds[name, n] for n in range(count)]) for name in contenders}


def _scores(arrays: Arrays) -> int:
    return math.prod(arrays[0].shape[:3]) * arrays[1].shape[1]


def _check_dense_fits(framework: Framework, arrays: Arrays) -> None:
    """A GPU raises an error when it is full, but the host would swap, or end the process."""
    widest = 4 * arrays[0].size * (2 + 2 * arrays[1].shape[1] / arrays[0].shape[1])
    needed = _TENSOR_COPIES * widest + framework.stores_scores * _SCORE_COPIES * 4 * _scores(arrays)
    if not framework.on_gpu and needed > (free := memory.available_bytes()):
        raise _NotTimedError(
            f"it would need about {needed / 1e9:,.1f} GB of memory, with {free / 1e9:,.1f} GB free"
        )


def _dense_steps(
    framework: Framework, arrays: Arrays, causal: bool, count: int
) -> tuple[dict[str, Steps], float]:
    """The forms that may be the fastest, and about the seconds of a training step."""
    _check_dense_fits(framework, arrays)
    short = [x[:, : _TRIAL_ON_GPU if framework.on_gpu else _TRIAL_ON_CPU] for x in arrays]
    makers: Mapping[str, Callable[[], Steps]] = framework.dense_forms(arrays, causal)
    names, expected = list(makers), 0.0
    if _scores(short) < _scores(arrays):
        trials = framework.dense_forms(short, causal).items()
        seconds = _seconds(framework, {name: make() for name, make in trials}, count, rounds=3)
        best = np.min(list(seconds.values()), axis=0)
        names = [name for name in names if (seconds[name] <= _HOPELESS * best).any()]
        expected = best[-1] * _scores(arrays) / _scores(short)
    if expected > _PATIENCE:
        raise _NotTimedError(
            f"a training step would take up to {expected:,.0f} s, "
            f"judging by its first {short[0].shape[1]:,} tokens"
        )
    steps = {name: makers[name]() for name in names}
    if framework.on_gpu:
        for one in steps.values():
            one[count - 1]()  # to run out of memory here, if at all
    return steps, expected


def compare(
    framework: Framework,
    contenders: Sequence[Sparse],
    problem: Problem,
    with_dense: bool,
    decoding: bool = False,
) -> Comparison:
    """Their layouts have the same visible positions. Decoding takes the last query alone."""
    layout, count = contenders[0].layout, 1 if decoding else 2
    arrays = random_arrays(problem, 1 if decoding else layout.shape[1], layout.shape[2])
    tensors, causal = framework.tensors(arrays), not decoding and within_causal(layout._structure)
    steps: dict[Hashable, Steps] = {
        n: framework.sparse(one, tensors) for n, one in enumerate(contenders)
    }
    forms: dict[str, Steps] = {}
    note, expected = None, 0.0
    try:
        if with_dense:
            forms, expected = _dense_steps(framework, arrays, causal, count)
    except _NotTimedError as reason:
        note = str(reason)
    except framework.out_of_memory:
        note = "it ran out of memory"
    steps.update(forms.items())
    seconds = _seconds(framework, steps, count, rounds=7 if expected < 1 else 3)

    def cost(forward: Hashable, training: Hashable) -> Cost:
        rise = framework.memory_rise(steps[training][count - 1])
        peak = None if rise is None else rise + sum(x.nbytes for x in arrays)
        trained = None if decoding else float(seconds[training][1])
        return Cost(float(seconds[forward][0]), trained, peak)

    sparse = [cost(n, n) for n in range(len(contenders))]
    if not forms:
        return Comparison(sparse, None, note)
    forward, training = (min(forms, key=lambda name: seconds[name][n]) for n in (0, -1))
    return Comparison(sparse, Dense((forward, training), causal, cost(forward, training)), None)
