"""Asks a rule about ranges of blocks in a row, and about single blocks."""

import numpy as np

from blocksparse._structure.structure import Coordinates, Grid
from blocksparse.patterns._rules.rule import Blocks, Rectangles, Rule

FAN_OUT = 4  # the parts into which a range is cut


def whole_row(grid: Grid) -> int:
    """The width of the range that covers a row: a power of `FAN_OUT`."""
    width = 1
    while width < grid.k_blocks:
        width *= FAN_OUT
    return width


def judge(rule: Rule, grid: Grid, row: np.ndarray, start: np.ndarray, width: int) -> np.ndarray:
    """The verdicts on `width` blocks from each `start`, or as many as the row has."""
    size = grid.block_size
    last_query = np.minimum((row + 1) * size, grid.q_len) - 1
    last_key = np.minimum((start + width) * size, grid.k_len) - 1
    return rule.judge(Rectangles(row * size, last_query, start * size, last_key))


def visible_words(rule: Rule, grid: Grid, at: Coordinates) -> np.ndarray:
    """Words [n, b], 0 past the lengths."""
    size = grid.block_size
    queries = np.minimum(at.query[:, None] * size + np.arange(size), grid.q_len - 1)
    return rule.words(Blocks(queries, at.key[:, None] * size, grid.k_len)) & grid.existing(at)
