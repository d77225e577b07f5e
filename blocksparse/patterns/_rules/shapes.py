"""The rules from which the library's patterns are made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from blocksparse._checks import nonzero
from blocksparse._structure import bits
from blocksparse.patterns._rules.draws import Draws
from blocksparse.patterns._rules.rule import UNKNOWN, Blocks, Rectangles, Rule, exactly
from blocksparse.patterns._rules.spans import Separable


def _span(blocks: Blocks, start: Any, stop: Any) -> np.ndarray:
    """Words of the keys from `start` up to `stop`."""
    before = [bits.first(key - blocks.first_key, blocks.size) for key in (start, stop)]
    return before[1] & ~before[0]


def _periodic(blocks: Blocks, start: Any, width: int, period: int) -> np.ndarray:
    """Words of the keys with `(j - start) % period < width`."""
    phase = (blocks.first_key - start) % period
    if period < blocks.size:
        by_phase = (np.arange(period)[:, None] + np.arange(blocks.size)) % period < width
        return bits.pack(by_phase).take(phase)
    first = blocks.first_key - phase
    return _span(blocks, first, first + width) | _span(
        blocks, first + period, first + period + width
    )


@dataclass(frozen=True)
class Band(Separable):
    """`-left <= j // size - i // size <= right`"""

    left: int
    right: int
    size: int = 1

    def judge(self, area: Rectangles) -> np.ndarray:
        runs = Rectangles(*(x // self.size for x in area)) if self.size > 1 else area
        low, high = runs.first_key - runs.last_query, runs.last_key - runs.first_query
        some = (high >= -self.left) & (low <= self.right)
        return exactly(some, (low >= -self.left) & (high <= self.right))

    def words(self, blocks: Blocks) -> np.ndarray:
        run = blocks.queries // self.size * self.size if self.size > 1 else blocks.queries
        reach = [min(runs * self.size, 2**62) for runs in (self.left, self.right + 1)]
        return _span(blocks, run - reach[0], run + reach[1])

    def places(self, j: np.ndarray) -> list[np.ndarray]:
        return [j // self.size]

    def spans(self, i: np.ndarray) -> list[tuple[Any, Any]]:
        return [(i // self.size - self.left, i // self.size + self.right)]


@dataclass(frozen=True)
class FirstKeys(Separable):
    count: int

    def judge(self, area: Rectangles) -> np.ndarray:
        return exactly(area.first_key < self.count, area.last_key < self.count)

    def words(self, blocks: Blocks) -> np.ndarray:
        return _span(blocks, 0, self.count)

    def places(self, j: np.ndarray) -> list[np.ndarray]:
        return [np.where(j < self.count, 0, 1)]

    def spans(self, i: np.ndarray) -> list[tuple[Any, Any]]:
        return [(0, 0)]


@dataclass(frozen=True)
class FirstQueries(Separable):
    count: int

    def judge(self, area: Rectangles) -> np.ndarray:
        return exactly(area.first_query < self.count, area.last_query < self.count)

    def words(self, blocks: Blocks) -> np.ndarray:
        return bits.first(blocks.size * (blocks.queries < self.count), blocks.size)

    def places(self, j: np.ndarray) -> list[np.ndarray]:
        return [np.zeros_like(j)]

    def spans(self, i: np.ndarray) -> list[tuple[Any, Any]]:
        return [(np.where(i < self.count, 0, 1), 0)]


@dataclass(frozen=True)
class Diagonals(Separable):
    """`(i - j) % stride == 0`"""

    stride: int

    def judge(self, area: Rectangles) -> np.ndarray:
        low, high = area.first_key - area.last_query, area.last_key - area.first_query
        multiples = high // self.stride - (low - 1) // self.stride
        return exactly(multiples > 0, multiples > high - low)

    def words(self, blocks: Blocks) -> np.ndarray:
        return _periodic(blocks, blocks.queries, 1, self.stride)

    def places(self, j: np.ndarray) -> list[np.ndarray]:
        return [j % self.stride]

    def spans(self, i: np.ndarray) -> list[tuple[Any, Any]]:
        return [(i % self.stride, i % self.stride)]


@dataclass(frozen=True)
class Columns(Separable):
    """`(j - start) % period < width`"""

    start: int
    width: int
    period: int

    def _before(self, key: np.ndarray) -> np.ndarray:
        periods, rest = np.divmod(key - self.start, self.period)
        return periods * self.width + np.minimum(rest, self.width)

    def judge(self, area: Rectangles) -> np.ndarray:
        visible = self._before(area.last_key + 1) - self._before(area.first_key)
        return exactly(visible > 0, visible > area.last_key - area.first_key)

    def words(self, blocks: Blocks) -> np.ndarray:
        return _periodic(blocks, self.start, self.width, self.period)

    def places(self, j: np.ndarray) -> list[np.ndarray]:
        return [(j - self.start) % self.period]

    def spans(self, i: np.ndarray) -> list[tuple[Any, Any]]:
        return [(0, self.width - 1)]


@dataclass(eq=False)
class Squares(Rule):
    """Chosen squares of `size` x `size` positions."""

    draws: Draws
    size: int

    def judge(self, area: Rectangles) -> np.ndarray:
        top, bottom, left, right = (x // self.size for x in area)
        some, every = np.zeros(len(top), bool), np.ones(len(top), bool)
        for step in range((bottom - top).max(initial=0) + 1):
            run = np.minimum(top + step, bottom)
            chosen, row = self.draws.chosen(run), run * self.draws.columns
            count = chosen.searchsorted(row + right + 1) - chosen.searchsorted(row + left)
            some, every = some | (count > 0), every & (count > right - left)
        return exactly(some, every)

    def words(self, blocks: Blocks) -> np.ndarray:
        run, columns = blocks.queries // self.size, self.draws.columns
        chosen, row = self.draws.chosen(run), run * columns
        right = np.minimum((blocks.first_key + blocks.size - 1) // self.size + 1, columns)
        at, end = (chosen.searchsorted(row + x) for x in (blocks.first_key // self.size, right))
        words = np.zeros(row.shape, bits.word_type(blocks.size))
        for step in range((end - at).max(initial=0)):
            start = (chosen.take(at + step, mode="clip") - row) * self.size
            words |= _span(blocks, start, start + self.size) * (at + step < end)
        return words


@dataclass(eq=False)
class Function(Rule):
    visible: Callable[[np.ndarray, np.ndarray], Any]

    def judge(self, area: Rectangles) -> np.ndarray:
        return np.full(len(area.first_key), UNKNOWN, np.uint8)

    def words(self, blocks: Blocks) -> np.ndarray:
        return self.words_of(*blocks.pairs())

    def words_of(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        i, j = i.astype(np.int64), j.astype(np.int64)  # copies, since the function may write
        shape = np.broadcast_shapes(i.shape, j.shape)
        visible = nonzero("the result of from_function's f", self.visible(i, j))
        if visible.shape not in ((), i.shape, j.shape, shape):
            raise ValueError(
                f"from_function's f must return the shape to which i and j broadcast, {shape}, "
                f"got {visible.shape}"
            )
        return bits.pack(np.broadcast_to(visible, shape))
