"""Refuses lengths at which a pattern would not mean what it says."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras import ops

from blocksparse._backends.interface import Tensor
from blocksparse._layout import Layout
from blocksparse._structure.causal import looks_ahead


@dataclass(frozen=True)
class Demands:
    is_square: bool  # another shape was made for other lengths
    is_one_way: bool
    grid_tokens: int  # of a two-way `neighborhood`, or 0


def is_one_way(layout: Layout) -> bool:
    """Whether no query sees a later key, apart from keys at the start, as with `sinks`.

    The start is the first half: a two-way pattern looks ahead in the second half too.
    """
    passes = layout._plan or [layout._as_pass]  # the plain form may be too large to build
    return not any(looks_ahead(one, layout.shape[2] // 2) for one in passes)


def demands_of(layout: Layout | None) -> Demands:
    if layout is None:
        return Demands(True, False, 0)
    grid, one_way = layout._token_grid, is_one_way(layout)
    tokens = 0 if grid is None or one_way else grid.prefix + math.prod(grid.shape)
    return Demands(layout.shape[1] == layout.shape[2], one_way, tokens)


def _at_least(length: Any, least: Any, message: Callable[[], str]) -> list[Tensor]:
    if not (isinstance(length, int) and isinstance(least, int)):
        is_short = ops.less(*(ops.cast(x, "int32") for x in (length, least)))
        return [ops.where(is_short, float("nan"), 1.0)]
    if length < least:
        raise ValueError(message())
    return []


def refuse_or_poison(demands: Demands, query: Tensor, value: Tensor, causal: bool) -> list[Tensor]:
    """For a call without a cache. Lengths that are not known yet give poisons."""
    queries, keys, poisons = ops.shape(query)[1], ops.shape(value)[1], []
    if query is not value and demands.is_square and (causal or demands.is_one_way):
        poisons += _at_least(
            queries,
            keys,
            lambda: (
                f"under a causal pattern, {queries} queries would attend from position 0 and miss "
                f"the last of the {keys} keys; to go on from earlier tokens, pass cache and "
                "cache_update_index"
            ),
        )
    if not causal and (tokens := demands.grid_tokens):
        poisons += _at_least(
            keys,
            tokens,
            lambda: (
                f"the input must fill the grid of the pattern's neighborhood, which has {tokens} "
                f"tokens, got {keys}; make a layer for the input's own grid"
            ),
        )
    return poisons
