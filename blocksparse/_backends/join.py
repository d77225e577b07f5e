"""Joins attention results over disjoint keys by their lse, in any framework."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from blocksparse._backends.ops import Tensor


class Arithmetic(Protocol):
    """The part of `Backend` that a join needs."""

    math: Any

    def constant(self, x: Tensor) -> Tensor: ...

    def weighted_sum(self, outs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor: ...


def shares(
    to: Arithmetic, lses: Sequence[Tensor], sink: Tensor = None
) -> tuple[list[Tensor], Tensor]:
    """Each result's share of the whole softmax, and the lse of that.

    `sink` is one more score for each head, with a value of 0.
    """
    math, logs = to.math, lses if sink is None else [*lses, sink]
    top = to.constant(functools.reduce(math.maximum, logs))
    blind = top == float("-inf")
    shift = math.where(blind, 0.0, top)
    sums = [math.exp(x - shift) for x in logs]
    total = math.where(blind, 1.0, sum(sums))  # keeps 0 / 0 out of the gradients too
    # Whatever gradient reaches the output of a query that sees no key, none reaches the sink.
    weights = [
        math.where(lse == float("-inf"), 0.0, sums[at] / total) for at, lse in enumerate(lses)
    ]
    return weights, top + math.log(total)


def join(
    to: Arithmetic, pairs: Sequence[Sequence[Tensor]], sink: Tensor = None
) -> tuple[Tensor, Tensor]:
    """One `(out, lse)` from several."""
    weights, lse = shares(to, [lse for _, lse in pairs], sink)
    return to.weighted_sum([out for out, _ in pairs], weights), lse
