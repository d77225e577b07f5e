"""A route is a way to call the attention, and a way to run that call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bench.cpu.routes.features import DECODING, Options, Problem
from blocksparse._measure.steps.interface import Steps


class Call(NamedTuple):
    attend: Callable[..., Any]  # of q, k and v, and of the options as keywords
    options: Options
    has_heads_first: bool = False


class Route(NamedTuple):
    steps_of: Callable[[Callable[..., Any], Sequence[Any]], Steps]
    ours: Callable[[Problem], Call | None]  # None if the route lacks the feature
    dense: Callable[[Problem], Sequence[Call]]  # the fastest counts; none has the feature


def the_op(problem: Problem) -> Call:
    return Call(problem.attend, problem.options)


def is_causal(problem: Problem) -> bool:
    """For dense attention, whose causal rule would put a single query first."""
    return problem.step != DECODING


def steps(
    route: Route, call: Call, inputs: Sequence[Any], tensors_of: Callable[..., Sequence[Any]]
) -> Steps:
    """The options' arrays are arguments of the step, so that no compiler can fold them."""
    arrays = {name: x for name, x in call.options.items() if isinstance(x, np.ndarray)}
    constants = {name: x for name, x in call.options.items() if name not in arrays}
    attend, names = call.attend, list(arrays)

    def with_options(q: Any, k: Any, v: Any, *others: Any) -> Any:
        return attend(q, k, v, **constants, **dict(zip(names, others, strict=True)))

    return route.steps_of(with_options, [*inputs, *tensors_of(list(arrays.values()))])
