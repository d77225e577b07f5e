"""The causal part of a layout."""

import numpy as np

from blocksparse._backends.interface import untraced
from blocksparse._layout import Layout
from blocksparse._structure import bits
from blocksparse._structure.structure import Coordinates, MaskPool


def _cut(layout: Layout) -> Layout | None:
    size, pool = layout.block_size, MaskPool(layout._grid)
    parts = [(*np.zeros((3, 0), np.int32), np.zeros(0, np.uint32))]
    for _, at, words in layout._structure.words():
        keys_seen = ((at.query - at.key) * size)[:, None] + np.arange(1, size + 1)
        words = words & bits.first(keys_seen, size)
        is_live = (at.key < at.query) | words.any(axis=1)
        parts.append((*at.take(is_live), pool.add(at.take(is_live), words[is_live])))
    *places, ids = map(np.concatenate, zip(*parts, strict=True))
    part = Layout._of(pool.structure(Coordinates(*places), ids))
    return None if part.num_visible == layout.num_visible else part


@untraced
def causal_part(layout: Layout) -> Layout:
    """The layout itself, with its order, if no query sees a later key."""
    return layout._once("causal part", lambda: _cut(layout)) or layout
