"""Cuts a neighborhood's grid into tiles of a block each.

A query tile meets the product of the key tiles that it meets on each axis. So each axis is counted
alone, for each width, and the tile is the best product.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from blocksparse.patterns._rules.neighbors import Axis, Neighbors

GROUP_SLOTS = 64  # the kernels share keys among as many queries
_UNIT_BITS = 3  # and skip the units of 8 queries and 8 keys that are wholly hidden
_NEAR_BEST = 1.1  # tiles that compute at most this times the least are compared more closely
_COUNTED_INDICES = 1024  # of a longer class; the rest is alike


class _Cut(NamedTuple):
    """Lays an axis out: class after class, in runs that each begin a tile."""

    axis: Axis
    extent: int  # as far as the tokens reach
    width: int  # of a tile
    run: int
    key_shift: int  # keys begin this far into their first run, so that windows begin with tiles

    def positions(self, index: np.ndarray, residue: np.ndarray | int, keys: bool) -> np.ndarray:
        room = -(-self.run // self.width) * self.width
        runs = -(-(self.axis.longest_class + self.key_shift) // self.run)
        run, within = np.divmod(index + self.key_shift * keys, self.run)
        return (residue * runs + run) * room + within


@functools.lru_cache(1024)
def _pairs_on_axis(cut: _Cut, width: int) -> int:
    """The pairs of positions computed in the first class, by `width` queries at a time."""
    key_width = min(width, cut.width)
    index = np.arange(min(-(-cut.extent // cut.axis.dilation), _COUNTED_INDICES))
    first, last = (
        cut.positions(np.minimum(x, index[-1]), 0, True) // key_width
        for x in cut.axis.window(index, cut.axis.longest_class)
    )
    starts = np.flatnonzero(np.diff(cut.positions(index, 0, False) // width, prepend=-1))
    ends = np.append(starts[1:], len(index)) - 1
    return int((last[ends] - first[starts] + 1).sum()) * width * key_width


def _pairs(cuts: Sequence[_Cut], nesting: Sequence[int]) -> int:
    """With as many queries at a time as the bits of `nesting` can number."""
    return math.prod(_pairs_on_axis(cut, 2 ** nesting.count(n)) for n, cut in enumerate(cuts))


def _cuts(axis: Axis, extent: int, width: int) -> list[_Cut]:
    whole_strides = max(width // axis.stride, 1) * axis.stride
    lead = axis.kernel // 2 - axis.stride // 2  # of a window before its first query
    shifts = 0, lead, lead + lead % 2  # an even one cuts fewer units at the borders
    ways = ((run, shift % run) for run in (width, whole_strides) for shift in shifts)
    return [_Cut(axis, extent, width, *way) for way in dict.fromkeys(ways)]


def _nest(cuts: Sequence[_Cut], size: int) -> list[int]:
    """The axis of each bit of a slot's place in its group, from the lowest.

    Each doubling takes the cheapest axis, so that units and groups are compact too.
    """
    nesting: list[int] = []
    while (slots := 2 ** len(nesting)) < GROUP_SLOTS:
        axes = [n for n, x in enumerate(cuts) if slots >= size or 2 ** nesting.count(n) < x.width]
        nesting = min(([*nesting, n] for n in axes[::-1]), key=lambda x: _pairs(cuts, x))
    # Within a unit, tokens keep the order that they have in memory.
    return sorted(nesting[:_UNIT_BITS], reverse=True) + nesting[_UNIT_BITS:]


def _best_tile(axes: Sequence[Axis], extents: Sequence[int], size: int) -> tuple[_Cut, ...]:
    """Of equals, the first, whose tokens lie closest in memory."""
    powers = [2**n for n in range(size.bit_length())]
    in_blocks = {
        cuts: math.prod(map(_pairs_on_axis, cuts, widths))
        for widths in itertools.product(powers, repeat=len(axes))
        if math.prod(widths) == size
        for cuts in itertools.product(*map(_cuts, axes, extents, widths))
    }

    def in_blocks_and_units(cuts: tuple[_Cut, ...]) -> int:
        return in_blocks[cuts] + _pairs(cuts, _nest(cuts, size)[:_UNIT_BITS])

    most = _NEAR_BEST * min(in_blocks.values())
    return min((x for x, pairs in in_blocks.items() if pairs <= most), key=in_blocks_and_units)


class Tiles:
    def __init__(self, rule: Neighbors, size: int, length: int) -> None:
        tokens, extents = length - rule.prefix, list[int]()
        for axis in rule.axes[::-1]:  # a length may end short of the grid
            extents.insert(0, min(axis.extent, tokens))
            tokens = -(-tokens // axis.extent)
        self._rule, self._cuts = rule, _best_tile(rule.axes, extents, size)
        self._nesting = _nest(self._cuts, size)

    def slots(self, length: int, keys: bool) -> np.ndarray:
        """A number for each token; the prefix and the suffix have groups of their own."""
        tokens = np.arange(length)
        positions = [
            cut.positions(*np.divmod(x, cut.axis.dilation), keys)
            for cut, x in zip(self._cuts, self._rule.coordinates(tokens), strict=True)
        ]
        within, group = np.zeros((2, length), np.int64)
        for bit, axis in enumerate(self._nesting):
            within |= (positions[axis] & 1) << bit
            positions[axis] >>= 1
        for position in positions:
            group = group * (position.max() + 1) + position
        group += -(-self._rule.prefix // GROUP_SLOTS)
        slots = np.where(tokens < self._rule.prefix, tokens, group * GROUP_SLOTS + within)
        suffix = slots[self._rule.end :]
        suffix[:] = (group.max() + 1) * GROUP_SLOTS + np.arange(len(suffix))
        return slots
