"""The lookup tables that drive the kernels. docs/transformer.md gives their format."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from blocksparse._layout import Layout
from blocksparse._structure import bits
from blocksparse._structure.structure import FULL, Structure

SPARE = -1


class Tables(NamedTuple):
    nt_lut: np.ndarray  # int32 [heads, blocks, 2]
    nn_lut: np.ndarray  # int32 [heads, q_blocks + blocks, 2]
    tn_lut: np.ndarray  # int32 [heads, k_blocks + blocks, 2]
    mask_ids: np.ndarray  # uint32 [heads, blocks]

    @property
    def used(self) -> np.ndarray:
        """bool [heads, blocks], false for spare blocks."""
        return self.nt_lut[..., 0] != SPARE


def _build(structure: Structure) -> Tables:
    grid, at = structure.grid, structure.coordinates()
    live = np.diff(structure.head_starts)
    used = np.arange(live.max()) < live[:, None]
    ids = np.arange(len(at.key), dtype=np.int32) - structure.head_starts[at.head]

    def pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        table = np.full((*used.shape, 2), SPARE, np.int32)
        table[..., 0][used], table[..., 1][used] = first, second
        return table

    def line_table(starts: np.ndarray, ids: np.ndarray, crosses: np.ndarray) -> np.ndarray:
        counts = np.diff(starts).reshape(grid.heads, -1)
        offsets = counts.shape[1] + counts.cumsum(axis=1) - counts
        spans = np.stack([offsets, counts], axis=2)
        return np.concatenate([spans, pairs(ids, crosses)], axis=1, dtype=np.int32)

    # With the heads along the diagonal of one matrix, one counting sort transposes them all.
    columns = scipy.sparse.csr_array(
        (ids, at.head * grid.k_blocks + at.key, structure.row_starts),
        (grid.heads * grid.q_blocks, grid.heads * grid.k_blocks),
    ).tocsc()
    mask_ids = np.full(used.shape, FULL, np.uint32)
    mask_ids[used] = structure.mask_ids
    tables = Tables(
        pairs(at.query, at.key),
        line_table(structure.row_starts, ids, at.key),
        line_table(columns.indptr, columns.data, columns.indices % grid.q_blocks),
        mask_ids,
    )
    for table in tables:
        table.flags.writeable = False
    return tables


def tables_of(layout: Layout) -> Tables:
    return layout._once("tables", lambda: _build(layout._structure))


def mask_words(layout: Layout) -> np.ndarray:
    """Words [heads, blocks, b] of each packed block's visible positions."""

    def build() -> np.ndarray:
        used, size = tables_of(layout).used, layout.block_size
        words = np.zeros((*used.shape, size), bits.word_type(size))
        ids = np.flatnonzero(used)
        for which, _, piece in layout._structure.words():
            words.reshape(-1, size)[ids[which]] = piece
        words.flags.writeable = False
        return words

    return layout._once("mask_words", build)


def table_inputs(layout: Layout) -> dict[str, np.ndarray]:
    """The tables as the ops take them, by input name."""
    tables = tables_of(layout)
    return {name: getattr(tables, name).view(np.uint32) for name in ("nt_lut", "nn_lut", "tn_lut")}


def mask_inputs(layout: Layout) -> dict[str, np.ndarray]:
    """The element mask as the ops take it: nothing, if all live blocks are full."""
    masks = layout._structure.masks
    if len(masks) == 0:
        return {}
    return {"mask_ids": tables_of(layout).mask_ids, "mask_bits": bits.as_bytes(masks)}


def live_scores(layout: Layout, heads: int, batch: int = 1) -> float:
    live = float(tables_of(layout).used.sum(axis=1).mean())
    return batch * heads * live * layout.block_size**2
