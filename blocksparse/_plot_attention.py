"""`plot_attention`, which imports Matplotlib only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from blocksparse import patterns
from blocksparse._checks import real_array, whole_number
from blocksparse._layout import Layout
from blocksparse.transformer import BlocksparseTransformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_attention(
    bst: BlocksparseTransformer | Layout | None, weights: Any, batch: int = 0
) -> Figure:
    """Draws the attention weights of one sample, with a panel for each head.

    Each pixel shows the largest weight that it covers. Masked pairs stay blank, so they look
    different from visible pairs of weight 0.

    Args:
        bst: a `Layout` or a `BlocksparseTransformer`, or None if nothing is masked.
        weights: dense, `[batch, heads, q_len, k_len]`, or packed as `bst.softmax` returns them,
            `[batch, heads, blocks, block_size, block_size]`.
        batch: the index of the sample to draw.

    Returns:
        The Matplotlib figure.
    """
    from blocksparse._draw.weights import plot_weights

    shape = list(np.shape(weights))
    if isinstance(bst, BlocksparseTransformer):
        layout, heads = bst.layout, bst.heads
    elif isinstance(bst, Layout):
        layout, heads = bst, bst.shape[0] if bst.shape[0] > 1 or len(shape) < 2 else shape[1]
    elif bst is not None:
        raise TypeError(
            f"bst must be a BlocksparseTransformer, a Layout or None, got {type(bst).__name__}"
        )
    elif len(shape) == 4 and all(shape):
        layout, heads = patterns.full().layout(*shape[2:]), shape[1]
    else:
        raise ValueError(f"weights must have shape [batch, heads, q_len, k_len], got {shape}")
    blocks = int(np.diff(layout._structure.head_starts).max())
    dense, packed = [heads, *layout.shape[1:]], [heads, blocks, *[layout.block_size] * 2]
    if shape[1:] not in (dense, packed) or heads == 0:
        packed_text, dense_text = (", ".join(map(str, sizes)) for sizes in (packed, dense))
        raise ValueError(
            f"weights must be packed, of shape [batch, {packed_text}], or dense, of shape "
            f"[batch, {dense_text}], got {shape}"
        )
    sample = weights[whole_number("batch", batch, -shape[0], shape[0] - 1)]
    return plot_weights(layout._structure, real_array("weights", sample).astype(np.float32))
