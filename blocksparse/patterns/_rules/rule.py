"""A rule is a pattern for one head at given lengths. It judges rectangles, and fills in blocks."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A verdict is the set of what a rectangle may be. It must never leave out the truth.
EMPTY, MIXED, FULL = 1, 2, 4
UNKNOWN = EMPTY | MIXED | FULL


def _meet(a: int, b: int) -> int:
    if EMPTY in (a, b):
        return EMPTY
    return b if a == FULL else a if b == FULL else EMPTY | MIXED


def _tables() -> tuple[np.ndarray, np.ndarray]:
    meets, opposites = np.zeros((8, 8), np.uint8), np.zeros(8, np.uint8)
    verdicts = np.arange(8)
    for a, b in itertools.product((EMPTY, MIXED, FULL), repeat=2):
        meets[np.ix_(verdicts & a != 0, verdicts & b != 0)] |= _meet(a, b)
        opposites[verdicts & a != 0] |= FULL // a
    return meets.ravel(), opposites


_MEETS, _OPPOSITES = _tables()


def exactly(some: np.ndarray, every: np.ndarray) -> np.ndarray:
    """The verdict where it is known if some position is visible, and if every one is."""
    return np.uint8(EMPTY) << (some.view(np.uint8) + every.view(np.uint8))


class Rectangles(NamedTuple):
    """int64 [n], all inclusive. The queries of each lie in one block."""

    first_query: np.ndarray
    last_query: np.ndarray
    first_key: np.ndarray
    last_key: np.ndarray


class Blocks(NamedTuple):
    queries: np.ndarray  # int64 [n, b]; the last one that exists stands in for any past it
    first_key: np.ndarray  # int64 [n, 1]
    k_len: int

    @property
    def size(self) -> int:
        return self.queries.shape[1]

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """`i` [n, b, 1] and `j` [n, 1, b], all within the lengths."""
        keys = np.minimum(self.first_key + np.arange(self.size), self.k_len - 1)
        return self.queries[:, :, None], keys[:, None, :]


class Rule(ABC):
    @abstractmethod
    def judge(self, area: Rectangles) -> np.ndarray:
        """uint8 [n]: a verdict on each."""

    @abstractmethod
    def words(self, blocks: Blocks) -> np.ndarray:
        """The visible positions, as words that broadcast to [n, b]. Past the lengths, anything."""


@dataclass
class Not(Rule):
    rule: Rule

    def judge(self, area: Rectangles) -> np.ndarray:
        return _OPPOSITES.take(self.rule.judge(area))

    def words(self, blocks: Blocks) -> np.ndarray:
        return ~self.rule.words(blocks)


@dataclass
class All(Rule):
    rules: Sequence[Rule]

    def judge(self, area: Rectangles) -> np.ndarray:
        verdicts = self.rules[0].judge(area)
        for rule in self.rules[1:]:
            verdicts = _MEETS.take(8 * verdicts + rule.judge(area))
        return verdicts

    def words(self, blocks: Blocks) -> np.ndarray:
        return functools.reduce(np.bitwise_and, (rule.words(blocks) for rule in self.rules))


def outline(rule: Rule) -> Iterator[Rule | str]:
    """Its operators, each before its parts. Equal rules have equal outlines, which are flat."""
    if isinstance(rule, (All, Not)):
        parts = rule.rules if isinstance(rule, All) else [rule.rule]
        yield f"{type(rule).__name__} of {len(parts)}"
        for part in parts:
            yield from outline(part)
    else:
        yield rule


def distinct_rules(rules: Sequence[Rule]) -> tuple[list[Rule], list[int]]:
    """The rules that differ, and which of them each of `rules` is."""
    first: dict[tuple[Rule | str, ...], tuple[int, Rule]] = {}
    which = [first.setdefault(tuple(outline(rule)), (len(first), rule))[0] for rule in rules]
    return [rule for _, rule in first.values()], which


def leaves(rule: Rule) -> Iterator[Rule]:
    """The rules in it that are made of no others."""
    return (x for x in outline(rule) if isinstance(x, Rule))


def negation(rule: Rule) -> Rule:
    return rule.rule if isinstance(rule, Not) else Not(rule)


def union(rules: Sequence[Rule]) -> Rule:
    return Not(All([negation(rule) for rule in rules]))
