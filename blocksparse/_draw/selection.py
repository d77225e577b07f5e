"""The figure of one sample and head of a selection."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from blocksparse._checks import MAX_LENGTH
from blocksparse._draw import figures
from blocksparse._draw.panel import head_panel
from blocksparse._structure import bits
from blocksparse._structure.structure import Grid, Structure, assemble


def _names_a_block(ids: np.ndarray, size: int) -> np.ndarray:
    return (ids >= 0) & (ids < MAX_LENGTH // size)


def shown_offset(ids: np.ndarray, size: int, per_query: bool) -> int:
    """The least q_offset at which the last block of each causal row is its own, or else 0."""
    step, is_block = 1 if per_query else size, _names_a_block(ids, size)
    rows = np.flatnonzero(is_block.any(1))
    starts = np.where(is_block, ids, 0).max(1, initial=0)[rows].astype(np.int64) * size
    offset = int((starts - rows * step).max(initial=0))
    # The last of several blocks of queries may be cut short, and so end a block sooner.
    slack = (rows == len(ids) - 1) * (step - 1)
    return offset if (offset + rows * step - slack < starts + size).all() else 0


def structure_of(
    ids: np.ndarray, size: int, causal: bool, per_query: bool, q_offset: int = 0
) -> Structure:
    """Of ids [rows, count]. Takes memory for the live blocks, and not for the positions.

    A selection has no lengths. So its keys reach as far as its queries do or, unless it is causal,
    as the greatest id if that is further.
    """
    step = 1 if per_query else size
    q_len = min(q_offset + len(ids) * step, MAX_LENGTH)
    if len(ids) == 0 or q_len <= 0:
        raise ValueError("a selection with no rows, or only padding, cannot be drawn")
    row, choice = np.nonzero(_names_a_block(ids, size))
    key, first = ids[row, choice].astype(np.int64), q_offset + row * step
    query = first // size
    if q_offset % step:  # each row has queries in two blocks
        key, first, query = np.tile(key, 2), np.tile(first, 2), np.append(query, query + 1)
    is_seen = (query >= 0) & (query * size < q_len) & ((key <= query) | (not causal))
    key, first, query = key[is_seen], first[is_seen], query[is_seen]
    k_len = q_len if causal else max(q_len, size * (int(key.max(initial=-1)) + 1))
    grid = Grid(size, 1, q_len, k_len)

    live, block = np.unique(query * grid.k_blocks + key, return_inverse=True)
    at = grid.coordinates(live)
    choosers, first = np.zeros((len(live), size), bool), first - query * size
    for n in range(step):
        is_here = (first + n >= 0) & (first + n < size)
        choosers[block[is_here], first[is_here] + n] = True
    on_diagonal = causal & (at.query == at.key)
    triangle, whole = bits.first(np.arange(size) + 1, size), bits.first(np.full(size, size), size)
    words = (
        np.where(on_diagonal[which, None], triangle, whole) * choosers[which]
        for which, _ in at.pieces(grid.blocks_per_piece)
    )
    return assemble(grid, at, words)


def plot_selection(
    ids: np.ndarray,
    block_size: int,
    causal: bool,
    per_query: bool,
    ax: Any = None,
    managed: bool = True,
    *,
    title: str | None = None,
    q_offset: int | None = None,
) -> Figure:
    if q_offset is None:
        q_offset = shown_offset(ids, block_size, per_query) if causal else 0
    structure = structure_of(ids, block_size, causal, per_query, q_offset)
    row = "query" if per_query else "row"
    count = ids.shape[1]
    heading = f"each {row} has up to {count:,} block{'s' * (count != 1)} of {block_size}"
    return figures.plot_panel(head_panel(structure, 0, "mask", heading), ax, managed, title)
