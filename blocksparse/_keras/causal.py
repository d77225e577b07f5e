"""The causal part of a layout, and whether it has any other."""

import numpy as np

from blocksparse._backends.interface import untraced
from blocksparse._layout import Layout
from blocksparse._structure import bits
from blocksparse._structure.passes import Pass
from blocksparse._structure.structure import FULL, Coordinates, MaskPool


def _not_later(one: Pass, at: Coordinates) -> np.ndarray:
    """Words `[blocks, size]` of the keys that come no later than their query."""
    size = one.structure.grid.block_size
    if one.orders is None:
        return bits.first(((at.query - at.key) * size)[:, None] + np.arange(1, size + 1), size)
    queries, keys = (order.reshape(-1, size) for order in one.orders)
    return bits.pack(keys[at.key][:, None, :] <= queries[at.query][:, :, None])


def _cut_pass(one: Pass) -> Pass:
    pool = MaskPool(one.structure.grid)
    parts = [(*np.zeros((3, 0), np.int32), np.zeros(0, np.uint32))]
    for _, at, words in one.structure.words():
        words = words & _not_later(one, at)
        is_live = words.any(axis=1)
        parts.append((*at.take(is_live), pool.add(at.take(is_live), words[is_live])))
    *places, ids = map(np.concatenate, zip(*parts, strict=True))
    return Pass(pool.structure(Coordinates(*places), ids), one.orders)


def _cut(layout: Layout) -> Layout | None:
    plain = _cut_pass(layout._as_pass).structure
    if plain.visible_counts().sum() == layout.num_visible:
        return None
    passes = [x for x in map(_cut_pass, layout._plan) if len(x.structure.key_blocks)]
    return Layout._of(plain, None, passes)


@untraced
def causal_part(layout: Layout) -> Layout:
    """With the layout's orders. The layout itself, if no query sees a later key."""
    return layout._once("causal part", lambda: _cut(layout)) or layout


def is_one_way(layout: Layout) -> bool:
    """Whether no query sees a later key, apart from keys at the start, as with `sinks`.

    The start is the first half: a two-way pattern looks ahead in the second half too.
    """
    structure, size = layout._structure, layout.block_size
    at, half = structure.coordinates(), layout.shape[2] // 2
    suspects = np.flatnonzero((at.key >= at.query) & (at.key >= half // size))
    for which, piece in at.take(suspects).pieces(structure.grid.blocks_per_piece):
        words, ids = structure.grid.existing(piece), structure.mask_ids[suspects[which]]
        words[ids != FULL] = structure.masks[ids[ids != FULL] - 1]
        at_the_start = bits.first(half - piece.key * size, size)[:, None]
        if (words & ~(_not_later(layout._as_pass, piece) | at_the_start)).any():
            return False
    return True
