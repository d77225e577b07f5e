"""The figure of one sample and head of a selection."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from blocksparse._checks import MAX_LENGTH
from blocksparse._draw import figures
from blocksparse._draw.panel import head_panel
from blocksparse._structure import bits
from blocksparse._structure.structure import Grid, Structure, assemble


def structure_of(ids: np.ndarray, size: int, causal: bool, per_query: bool) -> Structure:
    """Of ids [rows, count]. Takes memory for the live blocks, and not for the positions.

    A selection has no lengths or offsets. So its queries start at 0, and its keys reach as far as
    they do or, unless it is causal, as the greatest id if that is further.
    """
    if len(ids) == 0:
        raise ValueError("a selection with no rows cannot be drawn")
    q_len = len(ids) * (1 if per_query else size)
    row, slot = np.nonzero((ids >= 0) & (ids < MAX_LENGTH // size))
    key = ids[row, slot].astype(np.int64)
    query = row // size if per_query else row
    if causal:
        row, query, key = (x[key <= query] for x in (row, query, key))
    k_len = q_len if causal else max(q_len, size * (int(key.max(initial=-1)) + 1))
    grid = Grid(size, 1, q_len, k_len)

    live, block = np.unique(query * grid.k_blocks + key, return_inverse=True)
    at = grid.coordinates(live)
    choosers = np.full((len(live), size), not per_query)
    choosers[block, row % size] = True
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
) -> Figure:
    structure = structure_of(ids, block_size, causal, per_query)
    row = "query" if per_query else "row"
    count = ids.shape[1]
    heading = f"each {row} has up to {count:,} block{'s' * (count != 1)} of {block_size}"
    return figures.plot_panel(head_panel(structure, 0, "mask", heading), ax, managed, title)
