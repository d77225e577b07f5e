"""A structure as the arrays of a layout file."""

import numpy as np

from blocksparse._checks import MAX_BLOCKS
from blocksparse._layout import npz
from blocksparse._structure import bits
from blocksparse._structure.structure import FULL, Grid, MaskPool, Structure

_ARRAYS = ("row_starts", "key_blocks", "mask_ids", "masks")


def arrays_of(structure: Structure, prefix: str = "") -> dict[str, np.ndarray]:
    return {prefix + name: x for name, x in zip(_ARRAYS, structure.arrays, strict=True)}


def read(archive: npz.Archive, grid: Grid, prefix: str = "") -> Structure:
    size = grid.block_size
    starts = archive.integers(f"{prefix}row_starts", (grid.heads * grid.q_blocks + 1,), MAX_BLOCKS)
    if starts[0] != 0 or (np.diff(starts) < 0).any():
        raise ValueError(f"{prefix}row_starts must ascend from 0")
    live = int(starts[-1])
    keys = archive.integers(f"{prefix}key_blocks", (live,), grid.k_blocks - 1)
    index = np.arange(len(starts) - 1).repeat(np.diff(starts)) * grid.k_blocks + keys
    if (np.diff(index) <= 0).any():
        raise ValueError(f"{prefix}key_blocks must ascend in each row")
    masks = archive.read(f"{prefix}masks", live * size**2 // 8)
    if masks.dtype != bits.word_type(size) or masks.shape[1:] != (size,):
        raise ValueError(
            f"{prefix}masks must be uint{size} [count, {size}], got {masks.dtype} {masks.shape}"
        )
    ids = archive.integers(f"{prefix}mask_ids", (live,), len(masks))

    # Through a pool, since equality needs the canonical form, whoever wrote the file.
    at, pool, partial = grid.coordinates(index), MaskPool(grid), np.flatnonzero(ids != FULL)
    for which, piece in at.take(partial).pieces(grid.blocks_per_piece):
        ids[partial[which]] = pool.add(piece, masks[ids[partial[which]] - 1])
    return pool.structure(at, ids)
