"""Finds the live blocks of rules.

Each row of blocks is cut into ever shorter ranges until a rule knows that a range is empty or full.
Positions are evaluated only in the single blocks that are left.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from blocksparse._checks import check_fullest_head, check_live_blocks
from blocksparse._structure import structure
from blocksparse._structure.progress import Progress
from blocksparse._structure.structure import Grid, MaskPool, Structure
from blocksparse.patterns._build.estimate import refuse_clear_excess
from blocksparse.patterns._build.ranges import FAN_OUT, judge, visible_words, whole_row
from blocksparse.patterns._rules.rule import EMPTY, FULL, Rule, distinct_rules

_RANGES_AT_ONCE = 2**13  # their arrays stay in the cache


def _ranges(
    rule: Rule, grid: Grid, rows: np.ndarray, starts: np.ndarray, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
    """(row, first block, count, verdict) of ranges that are empty, full, or one block long."""
    for first in range(0, len(rows), _RANGES_AT_ONCE):
        row, start = (x[first : first + _RANGES_AT_ONCE] for x in (rows, starts))
        verdict = judge(rule, grid, row, start, width)
        done = (verdict == EMPTY) | (verdict == FULL) | (width == 1)
        yield row[done], start[done], np.minimum(width, grid.k_blocks - start[done]), verdict[done]
        part = width // FAN_OUT
        row = row[~done].repeat(FAN_OUT)
        start = (start[~done, None] + part * np.arange(FAN_OUT)).ravel()
        yield from _ranges(
            rule, grid, row[start < grid.k_blocks], start[start < grid.k_blocks], part
        )


class _Search:
    def __init__(self, grid: Grid, copies: np.ndarray) -> None:
        """Head `n` of `grid` stands for `copies[n]` heads of the layout."""
        self._grid, self._pool = grid, MaskPool(grid)
        self._copies, self._live = copies, np.zeros(grid.heads, np.int64)
        # Blocks go by their row-major index over all heads.
        self._full: list[tuple[np.ndarray, np.ndarray]] = []  # first index, count
        self._postponed: list[tuple[Rule, np.ndarray]] = []
        self._evaluated: list[tuple[np.ndarray, np.ndarray]] = []  # index, mask id

    def _count(self, head: int, blocks: int) -> None:
        self._live[head] += blocks
        check_live_blocks(int(self._live @ self._copies))
        check_fullest_head(int(self._copies.sum()), int(self._live[head]))

    def _evaluate(self, rule: Rule, indices: np.ndarray, progress: Progress) -> int:
        """Returns how many of the blocks are live."""
        grid, live = self._grid, 0
        for which, at in grid.coordinates(indices).pieces(grid.blocks_per_piece):
            words = visible_words(rule, grid, at)
            keep = np.asarray(words.any(axis=1))
            self._evaluated.append(
                (indices[which][keep], self._pool.add(at.take(keep), words[keep]))
            )
            live += int(keep.sum())
            progress.update(len(keep))
        return live

    def add_head(self, head: int, rule: Rule, progress: Progress) -> None:
        grid, width = self._grid, whole_row(self._grid)
        rows = np.arange(grid.q_blocks)
        for row, start, count, verdict in _ranges(rule, grid, rows, np.zeros_like(rows), width):
            index = (head * grid.q_blocks + row) * grid.k_blocks + start
            full, surely_live = verdict == FULL, verdict & EMPTY == 0
            self._full.append((index[full], count[full]))
            # Counted before any is evaluated, so that too large a layout is refused quickly.
            self._count(head, int(count[surely_live].sum()))
            self._postponed.append((rule, index[surely_live & ~full]))
            unsure = index[~surely_live & (verdict != EMPTY)]
            self._count(head, self._evaluate(rule, unsure, progress))
            progress.update(int(count.sum()) - len(unsure))

    def structure(self) -> Structure:
        with Progress("masking blocks", sum(len(x) for _, x in self._postponed)) as progress:
            for rule, indices in self._postponed:
                self._evaluate(rule, indices, progress)
        first, count = map(np.concatenate, zip(*self._full, strict=True))
        full = np.arange(count.sum()) + (first - count.cumsum() + count).repeat(count)
        parts = [(full, np.full(len(full), structure.FULL, np.uint32)), *self._evaluated]
        index, ids = map(np.concatenate, zip(*parts, strict=True))
        order = index.argsort(kind="stable")
        return self._pool.structure(self._grid.coordinates(index[order]), ids[order])


def search(grid: Grid, rules: Sequence[Rule]) -> Structure:
    """`rules` has one for each head. Equal ones are searched once."""
    refuse_clear_excess(grid, rules)
    distinct, of_head = distinct_rules(rules)
    grid = replace(grid, heads=len(distinct))
    found = _Search(grid, np.bincount(of_head))
    with Progress("finding live blocks", grid.heads * grid.q_blocks * grid.k_blocks) as progress:
        for head, rule in enumerate(distinct):
            found.add_head(head, rule, progress)
    return found.structure().with_heads(of_head)
