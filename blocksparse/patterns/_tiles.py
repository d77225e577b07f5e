"""Cuts a neighborhood's grid into tiles of a block each.

A query tile meets the product of the key tiles that it meets on each axis. So each axis is counted
alone, for each width, and the tile is the best product.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from blocksparse.patterns._neighbors import Axis, Neighbors

GROUP_SLOTS = 64  # the kernels share keys among as many queries
_COUNTED_INDICES = 1024  # of a longer class; the rest is alike


class _Cut(NamedTuple):
    """Lays an axis out: class after class, in runs that each begin a tile."""

    axis: Axis
    width: int  # of a tile
    run: int
    key_shift: int  # keys begin this far into their first run, so that windows begin with tiles

    def positions(self, index: np.ndarray, residue: np.ndarray | int, keys: bool) -> np.ndarray:
        room = -(-self.run // self.width) * self.width
        runs = -(-(self.axis.longest_class + self.key_shift) // self.run)
        run, within = np.divmod(index + self.key_shift * keys, self.run)
        return (residue * runs + run) * room + within

    def pairs(self, width: int, extent: int) -> int:
        """The pairs of positions computed in the first class, by `width` queries at a time."""
        key_width = min(width, self.width)
        index = np.arange(min(-(-extent // self.axis.dilation), _COUNTED_INDICES))
        tile = self.positions(index, 0, False) // width
        first, last = (
            self.positions(np.minimum(x, index[-1]), 0, True) // key_width
            for x in self.axis.window(index, self.axis.longest_class)
        )
        starts = np.flatnonzero(np.diff(tile, prepend=-1))
        ends = np.append(starts[1:], len(index)) - 1
        return int((last[ends] - first[starts] + 1).sum()) * width * key_width


def _best_cut(axis: Axis, width: int, extent: int) -> _Cut:
    whole_strides = max(width // axis.stride, 1) * axis.stride
    lead = axis.kernel // 2 - axis.stride // 2  # of a window before its first query
    cuts = [
        _Cut(axis, width, run, shift) for run in (width, whole_strides) for shift in (0, lead % run)
    ]
    return min(cuts, key=lambda cut: cut.pairs(width, extent))


class Tiles:
    def __init__(self, rule: Neighbors, size: int, length: int) -> None:
        self._rule, self._extents = rule, []
        tokens = length - rule.prefix
        for axis in rule.axes[::-1]:  # a length may end short of the grid
            self._extents.insert(0, min(axis.extent, tokens))
            tokens = -(-tokens // axis.extent)
        widths = [2**n for n in range(size.bit_length())]
        choices = [
            [(cut := _best_cut(axis, width, extent), cut.pairs(width, extent)) for width in widths]
            for axis, extent in zip(rule.axes, self._extents, strict=True)
        ]
        tiles = [x for x in itertools.product(*choices) if math.prod(c.width for c, _ in x) == size]
        # Of equals, the one whose tokens lie closest in memory: the first.
        self._cuts = [cut for cut, _ in min(tiles, key=lambda x: math.prod(n for _, n in x))]
        self._nesting = self._nest(size)

    def _pairs(self, widths: list[int]) -> int:
        return math.prod(map(_Cut.pairs, self._cuts, widths, self._extents))

    def _nest(self, size: int) -> list[int]:
        """The axis of each bit of a slot's place in its group, from the lowest.

        Each doubling takes the cheapest axis, so that parts of a tile, which the kernels can skip,
        and groups of tiles are compact too.
        """
        widths, nesting = [1] * len(self._cuts), []
        while (slots := math.prod(widths)) < GROUP_SLOTS:
            doubled = {
                n: [width << (m == n) for m, width in enumerate(widths)]
                for n, cut in reversed(list(enumerate(self._cuts)))
                if slots >= size or widths[n] < cut.width
            }
            axis, widths = min(doubled.items(), key=lambda item: self._pairs(item[1]))
            nesting.append(axis)
        return nesting

    def slots(self, length: int, keys: bool) -> np.ndarray:
        """A number for each token; the prefix comes first, in groups of its own."""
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
        return np.where(tokens < self._rule.prefix, tokens, group * GROUP_SLOTS + within)
