"""The rule of `neighborhood`: a window on each axis of a row-major grid."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from blocksparse._checks import MAX_LENGTH
from blocksparse.patterns._rules.rule import EMPTY, FULL, UNKNOWN, Blocks, Rectangles, exactly
from blocksparse.patterns._rules.spans import Separable


def _divmod(x: np.ndarray, divisor: int) -> tuple[np.ndarray, np.ndarray]:
    """NumPy vectorises `//` by a scalar, but neither `%` nor its own divmod."""
    quotient = x // divisor
    return quotient, x - quotient * divisor


class Axis(NamedTuple):
    """Its coordinates form `dilation` classes, and a window lies within a class."""

    extent: int
    kernel: int
    dilation: int
    stride: int
    shifts: bool  # a window at a border moves inwards; else it is cut short

    @property
    def longest_class(self) -> int:
        return -(-self.extent // self.dilation)

    def class_length(self, residue: np.ndarray) -> np.ndarray:
        return -((residue - self.extent) // self.dilation)

    def window(self, index: np.ndarray, length: Any) -> tuple[np.ndarray, np.ndarray]:
        """The first and last index seen in a class of `length`. Neither falls as these rise."""
        first = index // self.stride * self.stride + self.stride // 2 - self.kernel // 2
        if self.shifts:
            first = np.clip(first, 0, length - self.kernel)
        return np.maximum(first, 0), np.minimum(first + self.kernel, length) - 1

    def judge(self, area: Rectangles) -> tuple[np.ndarray, np.ndarray]:
        """Whether some, and whether all, pairs of coordinates are seen. Exact without dilation."""
        step = self.dilation
        first, earliest_last = self.window(area.first_query // step, self.extent // step)
        latest_first, last = self.window(area.last_query // step, self.longest_class)
        some = (area.last_key // step >= first) & (area.first_key // step <= last)
        if step == 1:
            return some, (area.first_key >= latest_first) & (area.last_key <= earliest_last)
        low, high = area.first_key - area.last_query, area.last_key - area.first_query
        return some & (high // step > (low - 1) // step), np.zeros_like(some)


@dataclass(frozen=True)
class Neighbors(Separable):
    axes: tuple[Axis, ...]
    prefix: int  # tokens before the grid, which neither see nor are seen
    suffix: int  # and likewise after it

    @property
    def end(self) -> int:
        """The first token after the grid."""
        return self.prefix + math.prod(axis.extent for axis in self.axes)

    def is_outside(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens < self.prefix) | (tokens >= self.end)

    def _nearest(self, tokens: np.ndarray) -> np.ndarray:
        """The token of the grid that is nearest to each."""
        return np.clip(tokens, self.prefix, min(self.end - 1, 2 * MAX_LENGTH))  # which int32 holds

    def coordinates(self, tokens: np.ndarray) -> list[np.ndarray]:
        """On each axis. A token outside the grid gets those of the nearest one in it."""
        rest, found = self._nearest(tokens) - self.prefix, []
        for axis in self.axes[:0:-1]:
            rest, coordinate = _divmod(rest, axis.extent)
            found.append(coordinate)
        return [rest, *found[::-1]]

    def _box(self, first: np.ndarray, last: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        """Corners [axes, n] of a box around a range of tokens, and whether the range fills it."""
        low, high = (np.array(self.coordinates(x.astype(np.int32))) for x in (first, last))
        wraps = np.zeros(len(first), bool)
        for n, axis in enumerate(self.axes):
            low[n], high[n] = np.where(wraps, 0, low[n]), np.where(wraps, axis.extent - 1, high[n])
            wraps |= low[n] != high[n]
        in_box = (high - low + 1).prod(axis=0, dtype=np.int64)
        return low, high, in_box == self._nearest(last) - self._nearest(first) + 1

    def judge(self, area: Rectangles) -> np.ndarray:
        *queries, q_fills = self._box(area.first_query, area.last_query)
        *keys, k_fills = self._box(area.first_key, area.last_key)
        some = np.minimum(area.last_query, area.last_key) >= self.prefix
        some &= np.maximum(area.first_query, area.first_key) < self.end
        every = np.minimum(area.first_query, area.first_key) >= self.prefix
        every &= np.maximum(area.last_query, area.last_key) < self.end
        for axis, *corners in zip(self.axes, *queries, *keys, strict=True):
            some_here, every_here = axis.judge(Rectangles(*corners))
            some, every = some & some_here, every & every_here
        verdicts = exactly(some, every)
        exact = q_fills & k_fills & all(axis.dilation == 1 for axis in self.axes)
        sure = exact | (verdicts == EMPTY) | (verdicts == FULL)
        return np.where(sure, verdicts, np.uint8(UNKNOWN))

    def words(self, blocks: Blocks) -> np.ndarray:
        _, rows, row = np.unique(blocks.queries[:, 0], return_index=True, return_inverse=True)
        first_keys, column = np.unique(blocks.first_key[:, 0], return_inverse=True)
        keys = np.minimum(first_keys[:, None] + np.arange(blocks.size), blocks.k_len - 1)
        return self.words_between(blocks.queries[rows], keys, row, column)

    # An axis's scale has its classes one after another.
    def places(self, j: np.ndarray) -> list[np.ndarray]:
        places = []
        for axis, y in zip(self.axes, self.coordinates(j), strict=True):
            index, residue = _divmod(y, axis.dilation)
            places.append(np.where(self.is_outside(j), -1, residue * axis.longest_class + index))
        return places

    def spans(self, i: np.ndarray) -> list[tuple[Any, Any]]:
        spans = []
        for axis, x in zip(self.axes, self.coordinates(i), strict=True):
            index, residue = _divmod(x, axis.dilation)
            first, last = axis.window(index, axis.class_length(residue))
            origin = residue * axis.longest_class
            spans.append((origin + first, np.where(self.is_outside(i), -2, origin + last)))
        return spans
