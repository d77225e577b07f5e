"""Estimates a rule's live blocks from a sample, since counting them may take minutes.

A probe picks a row of blocks and follows one random path down the ranges that the search would cut
it into. Weighted by the choices it had, what it finds is an unbiased estimate of the live blocks
(Knuth's estimate of a tree's size).

Too many blocks are refused by a bet. If the true count is within the limit, the product of
`1 + stake * (estimate / limit - 1)` over the probes has a mean of 1 at most, so the chance that it
ever reaches `_ODDS` is at most `1 / _ODDS`, whatever the rule. What is not refused here is counted
exactly by the search.
"""

from collections.abc import Sequence

import numpy as np

from blocksparse._checks import MAX_BLOCKS, too_many_blocks
from blocksparse._structure.structure import Coordinates, Grid
from blocksparse.patterns._build.ranges import FAN_OUT, judge, visible_words, whole_row
from blocksparse.patterns._rules.rule import EMPTY, FULL, Rule

_PROBES, _ROUNDS = 2**11, 16
_ODDS = 1e15
_STAKES = 0.9 / 2.0 ** np.arange(12)[:, None]  # the more the probes scatter, the smaller the best


def _probe(
    rule: Rule, grid: Grid, rows: np.ndarray, random: np.random.Generator, fan_out: int = FAN_OUT
) -> np.ndarray:
    """An estimate of the live blocks in each of `rows`."""
    live, weight = np.zeros(len(rows)), np.ones(len(rows))
    start, width = np.zeros_like(rows), whole_row(grid)
    while width > 1:
        parts = min(fan_out, width)
        width //= parts
        starts = start[:, None] + width * np.arange(parts)
        exists = starts < grid.k_blocks
        starts = np.where(exists, starts, 0)
        verdict = judge(rule, grid, rows.repeat(parts), starts.ravel(), width)
        verdict = np.where(exists, verdict.reshape(starts.shape), EMPTY)
        all_live = verdict == FULL if width > 1 else verdict & EMPTY == 0
        live += weight * (all_live * np.minimum(width, grid.k_blocks - starts)).sum(axis=1)
        undecided = ~all_live & (verdict != EMPTY)
        weight *= undecided.sum(axis=1)
        choice = (undecided + random.random(starts.shape)).argmax(axis=1)
        start = starts[np.arange(len(rows)), choice]
    unsure = np.flatnonzero(weight)
    blocks = Coordinates(np.zeros_like(unsure), rows[unsure], start[unsure])
    for which, at in blocks.pieces(grid.blocks_per_piece):
        live[unsure[which]] += weight[unsure[which]] * visible_words(rule, grid, at).any(axis=1)
    return live


def _estimates(rule: Rule, grid: Grid, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` estimates of one head's live blocks."""
    # Global tokens fill a few first rows, which a sample of all rows would miss.
    first_rows = min(grid.q_blocks, MAX_BLOCKS // (grid.heads * grid.k_blocks) + 1)
    live = np.zeros(count)
    for start, stop in ((0, first_rows), (first_rows, grid.q_blocks)):
        if start < stop:
            live += (stop - start) * _probe(rule, grid, random.integers(start, stop, count), random)
    return live


def live_blocks(rule: Rule, grid: Grid, thinning: int = 1) -> float:
    """About how many one head has, in a time that does not grow with them.

    Args:
        thinning: divides the size of the sample, up to 8.
    """
    if (blocks := grid.q_blocks * grid.k_blocks) <= grid.blocks_per_piece // (4 * thinning):
        return int(visible_words(rule, grid, grid.coordinates(np.arange(blocks))).any(axis=1).sum())
    # Evenly spaced rows, and more closely among the first, which global tokens may fill.
    edges = np.unique(np.minimum([0, 1, 16, grid.q_blocks], grid.q_blocks))
    probes = np.append(np.full(len(edges) - 2, _PROBES // 32), _PROBES // 2) // thinning
    spacing = (np.diff(edges) / probes).repeat(probes)
    rows = (spacing.cumsum() - spacing / 2).astype(np.int64)
    # A few probes cost little but their calls, so they take longer steps, and scatter less.
    fan_out = FAN_OUT if thinning < FAN_OUT else FAN_OUT**2
    return float((spacing * _probe(rule, grid, rows, np.random.default_rng(0), fan_out)).sum())


def refuse_clear_excess(grid: Grid, rules: Sequence[Rule]) -> None:
    """`rules` has one for each head."""
    if grid.heads * grid.q_blocks * grid.k_blocks <= MAX_BLOCKS:
        return
    random, estimates = np.random.default_rng(0), np.empty(0)
    for _ in range(_ROUNDS):
        heads, counts = np.unique(random.integers(grid.heads, size=_PROBES), return_counts=True)
        found = [_estimates(rules[h], grid, n, random) for h, n in zip(heads, counts, strict=True)]
        estimates = np.append(estimates, grid.heads * np.concatenate(found))
        if estimates.mean() <= MAX_BLOCKS:
            return
        winnings = np.log1p(_STAKES * (estimates / MAX_BLOCKS - 1)).sum(axis=1)
        if winnings.max() >= np.log(_ODDS * len(_STAKES)):
            raise too_many_blocks(f"about {float(f'{estimates.mean():.3g}'):,.0f}")
