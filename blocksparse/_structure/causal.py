"""The part of a structure in which no key comes after its query."""

import numpy as np

from blocksparse._structure import bits
from blocksparse._structure.structure import MaskPool, Structure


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
