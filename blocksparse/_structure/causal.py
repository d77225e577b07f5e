"""Whether a structure has keys that come after their query, and its part that has none."""

import numpy as np

from blocksparse._structure import bits
from blocksparse._structure.passes import Pass
from blocksparse._structure.structure import FULL, MaskPool, Structure


def looks_ahead(one: Pass, start: int = 0) -> bool:
    """Whether a query sees a later key, from position `start` on."""
    structure, grid = one.structure, one.structure.grid
    plain = (np.arange(n * grid.block_size, dtype=np.int32) for n in (grid.q_blocks, grid.k_blocks))
    queries, keys = (tokens.reshape(-1, grid.block_size) for tokens in one.orders or plain)
    first_later, at = np.maximum(queries + 1, start), structure.coordinates()
    suspects = np.flatnonzero(keys.max(axis=1)[at.key] >= first_later.min(axis=1)[at.query])
    for which, piece in at.take(suspects).pieces(grid.blocks_per_piece):
        words, ids = grid.existing(piece), structure.mask_ids[suspects[which]]
        words[ids != FULL] = structure.masks[ids[ids != FULL] - 1]
        if (words & bits.pack(keys[piece.key, None] >= first_later[piece.query, :, None])).any():
            return True
    return False


def causal_part(structure: Structure, orders: tuple[np.ndarray, np.ndarray] | None) -> Structure:
    """`orders` have the token in each slot of the queries and of the keys, or -1 for none."""
    grid, size = structure.grid, structure.grid.block_size
    plain = np.arange(grid.q_blocks * size), np.arange(grid.k_blocks * size)
    queries, keys = (tokens.reshape(-1, size) for tokens in orders or plain)
    pool, is_kept = MaskPool(grid), np.zeros(len(structure.mask_ids), bool)
    ids = [np.empty(0, np.uint32)]
    for which, at, words in structure.words():
        i, j = queries[at.query], keys[at.key]
        is_cut = j.max(axis=1) > i.min(axis=1)
        words[is_cut] &= bits.pack(j[is_cut, None, :] <= i[is_cut, :, None])
        is_kept[which] = np.asarray(words.any(axis=1))
        kept = is_kept[which]
        ids.append(pool.add(at.take(kept), words[kept]))
    return pool.structure(structure.coordinates().take(is_kept), np.concatenate(ids))
