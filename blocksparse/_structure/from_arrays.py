"""Makes a structure from what users give: block arrays, mask callbacks and element masks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse

from blocksparse._checks import check_live_blocks, nonzero, real_array
from blocksparse._structure import bits
from blocksparse._structure.progress import Progress
from blocksparse._structure.structure import Coordinates, Grid, Structure, assemble

MaskCallback = Callable[[tuple[int, int], int, int, int, int], Any]

ELEMENT_MASK_ADVICE = (
    "; if the layout's array has an entry for each position, not each block, use Layout.from_mask"
)


def shape_of(name: str, values: Any) -> tuple[int, ...]:
    return tuple(
        values.shape if hasattr(values, "shape") else real_array(name, values, hide=True).shape
    )


def _shape_with_heads(name: str, values: Any, axes: str) -> tuple[int, int, int]:
    shape = shape_of(name, values)
    if len(shape) not in (2, 3):
        raise ValueError(f"{name} must have shape [{axes}] or [heads, {axes}], got {list(shape)}")
    return shape[0] if len(shape) == 3 else 1, shape[-2], shape[-1]


def _live_indices(live: np.ndarray, advice: str = "") -> np.ndarray:
    check_live_blocks(int(np.count_nonzero(live)), advice)
    return np.flatnonzero(live)


def _sparse_indices(name: str, matrix: Any) -> np.ndarray:
    """The sorted flat indices of what is not 0. Entries at one place add up, as in SciPy."""
    entries = matrix.tocoo()
    indices = getattr(entries, "coords", None) or (entries.row, entries.col)
    flat, which = np.unique(np.ravel_multi_index(indices, entries.shape), return_inverse=True)
    sums = np.bincount(which, real_array(name, entries.data).astype(float), len(flat))
    return flat[nonzero(name, sums)]


def _ask(callback: MaskCallback, grid: Grid, at: Coordinates) -> Iterator[np.ndarray]:
    shape = (grid.block_size, grid.block_size)
    id_in_head = np.arange(len(at.key)) - np.searchsorted(at.head, at.head)
    with Progress("calling mask_callback", len(at.key)) as progress:
        for which, piece in at.pieces(grid.blocks_per_piece):
            visible = np.empty((len(piece.key), *shape), bool)
            for index, place in enumerate(np.stack([*piece, id_in_head[which]], axis=1).tolist()):
                mask = nonzero("the result of mask_callback", callback(shape, *place))
                if mask.shape != shape:
                    raise ValueError(
                        f"mask_callback must return shape {list(shape)}, got {list(mask.shape)} "
                        f"for head {place[0]}, query block {place[1]} and key block {place[2]}"
                    )
                visible[index] = mask
                progress.update()
            yield bits.pack(visible)


def from_blocks(
    name: str, blocks: Any, block_size: int, callback: MaskCallback | None
) -> Structure:
    if callback is not None and not callable(callback):
        raise TypeError(f"mask_callback must be a function or None, got {callback!r}")
    heads, q_blocks, k_blocks = _shape_with_heads(name, blocks, "q_blocks, k_blocks")
    try:
        grid = Grid(block_size, heads, q_blocks * block_size, k_blocks * block_size)
    except ValueError as error:
        too_large = heads * q_blocks * k_blocks > 0
        raise ValueError(f"{error}{ELEMENT_MASK_ADVICE if too_large else ''}") from None
    if scipy.sparse.issparse(blocks):
        live = _sparse_indices(name, blocks)
        check_live_blocks(len(live), ELEMENT_MASK_ADVICE)
    else:
        live = _live_indices(nonzero(name, blocks), ELEMENT_MASK_ADVICE)
    at = grid.coordinates(live)
    return assemble(grid, at, None if callback is None else _ask(callback, grid, at))


def _from_sparse_mask(mask: Any, grid: Grid) -> Structure:
    size, words_type = grid.block_size, bits.word_type(grid.block_size)
    head, i, j = np.unravel_index(
        _sparse_indices("mask", mask), (grid.heads, grid.q_len, grid.k_len)
    )
    flat = (head * grid.q_blocks + i // size) * grid.k_blocks + j // size
    live, which = np.unique(flat, return_inverse=True)
    check_live_blocks(len(live))
    words = np.zeros((len(live), size), words_type)
    np.bitwise_or.at(words, (which, i % size), words_type.type(1) << (j % size).astype(words_type))
    return assemble(grid, grid.coordinates(live), [words])


def _dense_words(mask: Any, grid: Grid, progress: Progress) -> np.ndarray:
    """Words [heads, q_blocks, k_blocks, b]."""
    size = grid.block_size
    mask = mask.reshape(grid.heads, grid.q_len, grid.k_len)
    padded = np.zeros((grid.heads, grid.q_blocks * size, grid.k_blocks * size // 8), np.uint8)
    step = size * max(1, grid.blocks_per_piece // (grid.heads * grid.k_blocks))
    for first in range(0, grid.q_len, step):
        visible = nonzero("mask", mask[:, first : first + step])
        row_bytes = np.packbits(visible, axis=-1, bitorder="little")
        _, queries, width = row_bytes.shape
        padded[:, first : first + queries, :width] = row_bytes
        progress.update(grid.heads * -(-queries // size) * grid.k_blocks)
    rows = padded.view(bits.word_type(size))
    return rows.reshape(grid.heads, grid.q_blocks, size, grid.k_blocks).swapaxes(2, 3)


def _live_words(words: np.ndarray, grid: Grid, at: Coordinates) -> Iterator[np.ndarray]:
    with Progress("masking blocks", len(at.key)) as progress:
        for _, piece in at.pieces(grid.blocks_per_piece):
            yield words[piece]
            progress.update(len(piece.key))


def from_element_mask(mask: Any, block_size: int) -> Structure:
    grid = Grid(block_size, *_shape_with_heads("mask", mask, "q_len, k_len"))
    if scipy.sparse.issparse(mask):
        return _from_sparse_mask(mask, grid)
    mask = real_array("mask", mask, hide=True)
    with Progress("reading the mask", grid.heads * grid.q_blocks * grid.k_blocks) as progress:
        words = _dense_words(mask, grid, progress)
    at = grid.coordinates(_live_indices(np.asarray(words.any(axis=3))))
    if len(at.key) == 0 and mask.dtype.kind not in "biu":
        raise ValueError(
            "mask is 0.0 everywhere, which hides nothing in an additive mask and everything "
            "here; pass `mask == 0` for an additive mask, or `mask != 0` to hide everything"
        )
    return assemble(grid, at, _live_words(words, grid, at))
