"""Turns a rule over tokens into one over the slots of an order, for the same search."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blocksparse._structure import bits
from blocksparse._structure.passes import SPARE, Orders
from blocksparse.patterns._build.ranges import FAN_OUT
from blocksparse.patterns._rules.rule import (
    EMPTY,
    FULL,
    UNKNOWN,
    All,
    Blocks,
    Not,
    Rectangles,
    Rule,
    exactly,
    leaves,
)
from blocksparse.patterns._rules.shapes import Function
from blocksparse.patterns._rules.spans import Separable


def _without_gaps(order: np.ndarray, size: int) -> np.ndarray:
    """Tokens [blocks, b], in which a token from nearby stands in for each spare slot."""
    tokens = order.reshape(-1, size)
    largest = tokens.max(axis=1)
    used = largest != SPARE
    nearest = np.maximum.accumulate(np.where(used, np.arange(len(used)), used.argmax()))
    return np.where(tokens == SPARE, largest[nearest, None], tokens)


class _Ranges(NamedTuple):
    """Aligned ranges of `FAN_OUT ** level` blocks."""

    level: int
    which: np.ndarray


def _ranges_around(area: Rectangles, size: int) -> tuple[_Ranges, _Ranges]:
    """Of queries and of keys: the shortest that hold the rectangles."""
    differing_bits = int((area.first_key ^ area.last_key).max(initial=0))
    level, width = 0, size
    while width <= differing_bits:
        level, width = level + 1, width * FAN_OUT
    return _Ranges(0, area.first_query // size), _Ranges(level, area.first_key // width)


class _Bounds:
    """The least and the greatest of values [b, blocks] in each range that the search asks about."""

    def __init__(self, values: np.ndarray) -> None:
        self._levels = [(values.min(axis=0), values.max(axis=0))]
        while len((level := self._levels[-1])[0]) > 1:
            starts = np.arange(0, len(level[0]), FAN_OUT)
            self._levels.append(
                (np.minimum.reduceat(level[0], starts), np.maximum.reduceat(level[1], starts))
            )

    def of(self, ranges: _Ranges) -> tuple[np.ndarray, np.ndarray]:
        least, greatest = self._levels[ranges.level]
        return least.take(ranges.which), greatest.take(ranges.which)


class _SeparableInSlots(Rule):
    def __init__(self, rule: Separable, queries: np.ndarray, keys: np.ndarray) -> None:
        self._rule, self._queries, self._keys = rule, queries, keys
        scales = rule.scales(*(np.ascontiguousarray(x.T, np.int64) for x in (queries, keys)))
        self._bounds = [[_Bounds(values) for values in scale] for scale in scales]

    def _some_and_every(self, queries: _Ranges, keys: _Ranges) -> tuple[np.ndarray, np.ndarray]:
        """Whether a position may be visible, and whether all surely are."""
        some, every = np.ones((2, len(keys.which)), bool)
        for firsts, lasts, places in self._bounds:
            first, last = firsts.of(queries), lasts.of(queries)
            least, greatest = places.of(keys)
            some &= (greatest >= first[0]) & (least <= last[1])
            every &= (least >= first[1]) & (greatest <= last[0])
        return some, every

    def judge(self, area: Rectangles) -> np.ndarray:
        some, every = self._some_and_every(*_ranges_around(area, self._keys.shape[1]))
        return np.where(every, FULL, np.where(some, UNKNOWN, EMPTY)).astype(np.uint8)

    def words(self, blocks: Blocks) -> np.ndarray:
        # Another part of the expression may be what left a block undecided.
        at = _at(blocks)
        some, every = self._some_and_every(*(_Ranges(0, x) for x in at))
        words = bits.first(every * blocks.size, blocks.size)[:, None].repeat(blocks.size, axis=1)
        if len(unsure := np.flatnonzero(some & ~every)):
            (rows, row), (columns, column) = (np.unique(x[unsure], return_inverse=True) for x in at)
            i, j = self._queries[rows].astype(np.int64), self._keys[columns].astype(np.int64)
            words[unsure] = self._rule.words_between(i, j, row, column)
        return words


@dataclass(eq=False)
class _FunctionInSlots(Rule):
    rule: Function
    queries: np.ndarray
    keys: np.ndarray

    def judge(self, area: Rectangles) -> np.ndarray:
        return self.rule.judge(area)

    def words(self, blocks: Blocks) -> np.ndarray:
        row, column = _at(blocks)
        return self.rule.words_of(self.queries[row][:, :, None], self.keys[column][:, None, :])


class _Occupied(Rule):
    """Where both slots hold a token."""

    def __init__(self, orders: Orders, size: int) -> None:
        self._queries, keys = (order.reshape(-1, size) != SPARE for order in orders)
        self._key_words, self._bounds = bits.pack(keys), (_Bounds(self._queries.T), _Bounds(keys.T))

    def judge(self, area: Rectangles) -> np.ndarray:
        queries, keys = _ranges_around(area, self._queries.shape[1])
        every_query, some_query = self._bounds[0].of(queries)
        every_key, some_key = self._bounds[1].of(keys)
        return exactly(some_query & some_key, every_query & every_key)

    def words(self, blocks: Blocks) -> np.ndarray:
        row, column = _at(blocks)
        return self._key_words[column, None] * self._queries[row]


def _at(blocks: Blocks) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each."""
    return blocks.queries[:, 0] // blocks.size, blocks.first_key[:, 0] // blocks.size


def needs_plain_order(rule: Rule) -> bool:
    """Random squares do: in another order, only a visit to every pair would find them."""
    return not all(isinstance(leaf, (Separable, Function)) for leaf in leaves(rule))


class Slots:
    def __init__(self, orders: Orders, size: int) -> None:
        self._queries, self._keys = (_without_gaps(order, size) for order in orders)
        self._occupied = _Occupied(orders, size)
        self._known: dict[Separable, Rule] = {}

    def rule(self, over_tokens: Rule) -> Rule:
        return All([self._occupied, self._translated(over_tokens)])

    def _translated(self, rule: Rule) -> Rule:
        if isinstance(rule, All):
            return All([self._translated(part) for part in rule.rules])
        if isinstance(rule, Not):
            return Not(self._translated(rule.rule))
        if isinstance(rule, Function):
            return _FunctionInSlots(rule, self._queries, self._keys)
        assert isinstance(rule, Separable)
        if rule not in self._known:
            self._known[rule] = _SeparableInSlots(rule, self._queries, self._keys)
        return self._known[rule]
