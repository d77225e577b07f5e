"""A head at a resolution that a picture can show: exact shares of positions in cells."""

from typing import NamedTuple

import numpy as np

from blocksparse._structure import bits
from blocksparse._structure.structure import FULL, Coordinates, Grid, Structure

_PIECE = 2**22  # parts of blocks that are added up at a time


class Cells(NamedTuple):
    """Along one axis. `span` divides the block size or is a multiple of it."""

    start: int  # a multiple of both
    stop: int  # a multiple of both, or the axis's length
    span: int

    @property
    def edges(self) -> np.ndarray:
        return np.append(np.arange(self.start, self.stop, self.span), self.stop)


class Shares(NamedTuple):
    """Of each cell's positions, [rows, columns]."""

    live: np.ndarray  # lie in a live block
    visible: np.ndarray
    full: np.ndarray  # lie in a full block


def _outlines(grid: Grid) -> np.ndarray:
    """Words [4, b] of a full block: inside, in the last column, in the last row, and in both."""
    query, key = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    last = Coordinates(0 * key, query * (grid.q_blocks - 1), key * (grid.k_blocks - 1))
    return grid.existing(last)


def _counts_in_parts(words: np.ndarray, down: int, across: int) -> np.ndarray:
    """Blocks of words [n, b], each cut into parts, to the set bits of those [n, down, across]."""
    size = words.shape[1]
    counts, step = np.empty((len(words), down, across), np.uint16), _PIECE // size**2
    for start in range(0, len(words), step):
        piece = words[start : start + step]
        if across == 1:
            found = bits.count(piece.reshape(len(piece), down, 1, -1))[..., None]
        else:
            found = bits.unpack(piece).reshape(len(piece), down, -1, size).sum(2, np.uint16)
        counts[start : start + step] = found.reshape(len(piece), down, across, -1).sum(3)
    return counts


def _blocks_within(
    structure: Structure, head: int, rows: Cells, columns: Cells
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Their query blocks, key blocks and mask ids."""
    size, first_row = structure.grid.block_size, head * structure.grid.q_blocks
    top, bottom = rows.start // size, -(-rows.stop // size)
    starts = structure.row_starts[first_row + top : first_row + bottom + 1]
    query = np.arange(top, bottom, dtype=np.int32).repeat(np.diff(starts))
    key, ids = (x[starts[0] : starts[-1]] for x in (structure.key_blocks, structure.mask_ids))
    inside = (key >= columns.start // size) & (key < -(-columns.stop // size))
    return (query, key, ids) if inside.all() else (query[inside], key[inside], ids[inside])


def shares(structure: Structure, head: int, rows: Cells, columns: Cells) -> Shares:
    """Takes time and memory for the cells and the live blocks, and not for the positions."""
    grid, size = structure.grid, structure.grid.block_size
    query, key, ids = _blocks_within(structure, head, rows, columns)
    down, across = (max(1, size // cells.span) for cells in (rows, columns))
    used = np.zeros(len(structure.masks) + 1, bool)
    used[ids] = True
    outlines = _counts_in_parts(_outlines(grid), down, across)
    masks = _counts_in_parts(structure.masks[used[1:]], down, across)
    masks = np.concatenate([np.zeros_like(outlines[:1]), masks])  # for FULL
    place_of_mask = np.append(0, used[1:].cumsum())

    heights, widths = np.diff(rows.edges), np.diff(columns.edges)
    height, width = len(heights) + down, len(widths) + across  # a last block may overhang
    within = np.arange(down)[:, None] * width + np.arange(across)
    totals, step = np.zeros((3, height * width)), _PIECE // (down * across)
    for start in range(0, len(ids), step):
        i, j, own = (x[start : start + step] for x in (query, key, ids))
        row, column = (
            (i * size - rows.start) // rows.span,
            (j * size - columns.start) // columns.span,
        )
        cell = (row.astype(np.int64) * width + column)[:, None, None] + within
        live = outlines[2 * (i == grid.q_blocks - 1) + (j == grid.k_blocks - 1)]
        full = live * (own == FULL)[:, None, None]
        for total, counts in zip(
            totals, (live, full + masks[place_of_mask[own]], full), strict=True
        ):
            total += np.bincount(cell.ravel(), counts.ravel(), len(total))
    found = totals.reshape(3, height, width)[:, : len(heights), : len(widths)]
    found /= np.outer(heights, widths)
    return Shares(*found)


def seen_by(structure: Structure, head: int, query: int) -> np.ndarray:
    """bool [k_len], true for the keys that one query sees."""
    grid, size = structure.grid, structure.grid.block_size
    top = query // size * size
    _, key, ids = _blocks_within(structure, head, Cells(top, top + 1, 1), Cells(0, grid.k_len, 1))
    seen = np.zeros((grid.k_blocks, size), bool)
    seen[key] = True
    seen[key[ids != FULL]] = bits.unpack(structure.masks[ids[ids != FULL] - 1, query - top])
    return seen.ravel()[: grid.k_len]
