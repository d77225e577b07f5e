"""Makes a structure from what users give: block arrays, mask callbacks and element masks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from blocksparse import _bits
from blocksparse._checks import check_live_blocks, nonzero
from blocksparse._structure import Coordinates, Grid, Structure, assemble

MaskCallback = Callable[[tuple[int, int], int, int, int, int], Any]


def _with_heads(name: str, shape: tuple[int, ...], axes: str) -> tuple[int, int, int]:
    if len(shape) not in (2, 3):
        raise ValueError(f"{name} must have shape [{axes}] or [heads, {axes}], got {list(shape)}")
    return shape[0] if len(shape) == 3 else 1, shape[-2], shape[-1]


def _coordinates(flat: np.ndarray, grid: Grid) -> Coordinates:
    rows, key = np.divmod(flat, grid.k_blocks)
    head, query = np.divmod(rows, grid.q_blocks)
    return Coordinates(head, query, key)


def _live_indices(live: np.ndarray) -> np.ndarray:
    check_live_blocks(int(np.count_nonzero(live)))
    return np.flatnonzero(live)


def _sparse_live_indices(name: str, blocks: Any) -> np.ndarray:
    entries = blocks.tocoo()
    indices = getattr(entries, "coords", None) or (entries.row, entries.col)
    flat, which = np.unique(np.ravel_multi_index(indices, entries.shape), return_inverse=True)
    nonzero(name, entries.data)
    # Entries at one place add up, as in SciPy, and an explicit 0 is not live.
    live = flat[np.bincount(which, entries.data.astype(float), len(flat)) != 0]
    check_live_blocks(len(live))
    return live


def _ask(callback: MaskCallback, grid: Grid, at: Coordinates) -> Iterator[np.ndarray]:
    shape = (grid.block_size, grid.block_size)
    id_in_head = np.arange(len(at.key)) - np.searchsorted(at.head, at.head)
    for which, piece in at.pieces(grid.blocks_per_piece):
        visible = np.empty((len(piece.key), *shape), bool)
        for index, place in enumerate(np.stack([*piece, id_in_head[which]], axis=1).tolist()):
            mask = nonzero("the result of mask_callback", callback(shape, *place))
            if mask.shape != shape:
                raise ValueError(
                    f"mask_callback must return shape {list(shape)}, got {list(mask.shape)} for "
                    f"head {place[0]}, query block {place[1]} and key block {place[2]}"
                )
            visible[index] = mask
        yield _bits.pack(visible)


def from_blocks(
    name: str, blocks: Any, block_size: int, callback: MaskCallback | None
) -> Structure:
    if callback is not None and not callable(callback):
        raise TypeError(f"mask_callback must be a function or None, got {callback!r}")
    sparse = scipy.sparse.issparse(blocks)
    if not sparse:
        blocks = nonzero(name, blocks)
    heads, q_blocks, k_blocks = _with_heads(name, blocks.shape, "q_blocks, k_blocks")
    grid = Grid(block_size, heads, q_blocks * block_size, k_blocks * block_size)
    at = _coordinates(_sparse_live_indices(name, blocks) if sparse else _live_indices(blocks), grid)
    return assemble(grid, at, None if callback is None else _ask(callback, grid, at))


def from_element_mask(mask: Any, block_size: int) -> Structure:
    visible = nonzero("mask", mask.toarray() if scipy.sparse.issparse(mask) else mask)
    grid = Grid(block_size, *_with_heads("mask", visible.shape, "q_len, k_len"))
    row_bytes = np.packbits(visible, axis=-1, bitorder="little")
    padded = np.zeros(
        (grid.heads, grid.q_blocks * block_size, grid.k_blocks * block_size // 8), np.uint8
    )
    padded[:, : grid.q_len, : row_bytes.shape[-1]] = row_bytes
    rows = padded.view(_bits.word_type(block_size))
    words = rows.reshape(grid.heads, grid.q_blocks, block_size, grid.k_blocks).swapaxes(2, 3)
    at = _coordinates(_live_indices(np.asarray(words.any(axis=3))), grid)
    return assemble(grid, at, (words[piece] for _, piece in at.pieces(grid.blocks_per_piece)))


def rank(name: str, blocks: Any) -> int:
    return len(blocks.shape if hasattr(blocks, "shape") else nonzero(name, blocks).shape)
