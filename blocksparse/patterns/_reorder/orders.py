"""The orders of tokens that a pattern's rules suggest. Any order is right; some fill blocks."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from blocksparse._checks import MAX_LENGTH, MAX_LINES
from blocksparse._structure.passes import SPARE, Orders
from blocksparse._structure.plain import Plain
from blocksparse._structure.structure import Coordinates, Grid
from blocksparse.patterns._build.ranges import visible_words
from blocksparse.patterns._reorder.tiles import GROUP_SLOTS, Tiles
from blocksparse.patterns._rules.neighbors import Neighbors
from blocksparse.patterns._rules.rule import Rule
from blocksparse.patterns._rules.shapes import Columns, Diagonals, FirstKeys, FirstQueries

Term = Sequence[Rule]  # what all of these show

_MOST_SUGGESTIONS = 8  # each costs time and memory to judge


class _Numbering(NamedTuple):
    """A distinct slot number for each token. Aligned runs of `unit` numbers stay together."""

    queries: np.ndarray
    keys: np.ndarray
    unit: int


def _by_class(classes: np.ndarray, unit: int) -> np.ndarray:
    """Numbers that list class after class, each from a multiple of `unit`."""
    counts = np.bincount(classes)
    gaps = -counts % unit
    numbers = np.empty(len(classes), np.int64)
    numbers[classes.argsort(kind="stable")] = np.arange(len(classes))
    return numbers + (gaps.cumsum() - gaps)[classes]


def suggestions(terms: Sequence[Term], length: int) -> list[Rule]:
    found: list[Rule] = []
    for term in terms:
        stride = math.lcm(*(x.stride for x in term if isinstance(x, Diagonals)))
        found += [Diagonals(stride)] if 1 < stride < length else []
        found += [x for x in term if isinstance(x, Neighbors) and x.prefix < length]
        # Heads whose summaries differ by a multiple of their width share an order.
        found += [
            Columns(x.start % (x.period if x.period % x.width else x.width), x.width, x.period)
            for x in term
            if isinstance(x, Columns) and 0 < x.width < x.period < length
        ]
    return list(dict.fromkeys(found))[:_MOST_SUGGESTIONS]


def _numberings(rule: Rule, grid: Grid) -> Iterator[_Numbering]:
    size, i, j = grid.block_size, np.arange(grid.q_len), np.arange(grid.k_len)
    if isinstance(rule, Diagonals):
        # Padding keeps classes out of each other's blocks, but may add blocks that are near empty.
        longest = -(-max(len(i), len(j)) // rule.stride)
        for unit in (min(size, 1 << (longest - 1).bit_length()), 1):
            queries, keys = (_by_class(x % rule.stride, unit) for x in (i, j))
            yield _Numbering(queries, keys, size)
    elif isinstance(rule, Neighbors):
        tiles = Tiles(rule, size, max(len(i), len(j)))
        yield _Numbering(tiles.slots(len(i), False), tiles.slots(len(j), True), GROUP_SLOTS)
    elif isinstance(rule, Columns):
        yield _Numbering(i, _by_class(rule.places(j)[0] // rule.width, size), size)


def _shared_tokens(terms: Sequence[Term], grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Whether each query, and each key, is one of a few that a term singles out."""
    queries, keys = np.zeros(grid.q_len, bool), np.zeros(grid.k_len, bool)
    kinds = (FirstQueries, FirstKeys, Columns)
    for rule in {x for term in terms for x in term if isinstance(x, kinds)}:
        if isinstance(rule, Columns):
            if 2 * rule.width <= rule.period:
                keys |= rule.places(np.arange(grid.k_len))[0] < rule.width
        elif 2 * rule.count <= len(tokens := keys if isinstance(rule, FirstKeys) else queries):
            tokens[: rule.count] = True
    return queries, keys


def _live_on_diagonal(rules: Sequence[Rule], grid: Grid) -> np.ndarray:
    """For each of its blocks, in any head. The diagonal runs on along the last row or column."""
    steps = np.arange(max(grid.q_blocks, grid.k_blocks))
    rows, columns = (np.minimum(steps, count - 1) for count in (grid.q_blocks, grid.k_blocks))
    live = np.zeros(len(steps), bool)
    for which, at in Coordinates(0 * steps, rows, columns).pieces(grid.blocks_per_piece):
        for rule in rules:
            if not live[which].all():
                live[which] |= visible_words(rule, grid, at).any(axis=1)
    return live


def _unused_tokens(rules: Sequence[Rule], plain: Plain) -> tuple[np.ndarray, np.ndarray]:
    """Whether each query, and each key, may lie in no live block of the plain form.

    Under most patterns a token sees itself, and then the diagonal answers for all of them.
    """
    grid = plain.grid
    rows = columns = _live_on_diagonal(rules, grid)
    if not rows.all() and (structure := plain.if_it_fits()) is not None:
        rows = np.diff(structure.row_starts).reshape(grid.heads, -1).sum(axis=0)
        columns = np.bincount(structure.key_blocks, minlength=grid.k_blocks)
    queries, keys = ((x == 0).repeat(grid.block_size) for x in (rows, columns))
    return queries[: grid.q_len], keys[: grid.k_len]


def _order(
    numbers: np.ndarray, unit: int, first: np.ndarray | bool, last: np.ndarray
) -> np.ndarray | None:
    """The tokens `first` and `last` move to blocks of their own, and leave their slots spare."""
    numbers, first = numbers.copy(), first & ~last
    numbers[last] = (numbers.max() // unit + 1) * unit + np.arange(last.sum())
    numbers[first] = np.arange(first.sum()) - (first.sum() // unit + 1) * unit
    units, place = np.unique(numbers // unit, return_inverse=True)
    if len(units) * unit > MAX_LENGTH:
        return None
    order = np.full(len(units) * unit, SPARE, np.int32)
    order[place * unit + numbers % unit] = np.arange(len(numbers))
    order.flags.writeable = False
    return order


def candidates(rules: Sequence[Rule], terms: Sequence[Term], plain: Plain) -> list[Orders]:
    """Tokens that the plain layout never reads stay out of the others' blocks: they may be NaN."""
    grid, found = plain.grid, dict[tuple[bytes, bytes], Orders]()
    shared, unused = _shared_tokens(terms, grid), _unused_tokens(rules, plain)

    def add(numbering: _Numbering, first: Sequence[np.ndarray | bool]) -> None:
        queries = _order(numbering.queries, numbering.unit, first[0], unused[0])
        keys = _order(numbering.keys, numbering.unit, first[1], unused[1])
        if queries is None or keys is None:
            return
        if grid.heads * max(len(queries), len(keys)) <= MAX_LINES * grid.block_size:
            found.setdefault((queries.tobytes(), keys.tobytes()), (queries, keys))

    for rule in suggestions(terms, max(grid.q_len, grid.k_len)):
        for numbering in _numberings(rule, grid):
            add(numbering, (False, False))
            if not isinstance(rule, Columns) and any(x.any() for x in shared):
                add(numbering, shared)
        if isinstance(rule, Columns):
            add(_Numbering(np.arange(grid.q_len), np.arange(grid.k_len), grid.block_size), shared)
    return list(found.values())
