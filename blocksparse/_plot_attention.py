"""`plot_attention`, which imports Matplotlib only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from blocksparse._checks import real_array, whole_number
from blocksparse.transformer import BlocksparseTransformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_attention(bst: BlocksparseTransformer, weights: Any, batch: int = 0) -> Figure:
    """Draws one sample of packed weights, with a panel for each head."""
    from blocksparse._draw.weights import plot_weights

    if not isinstance(bst, BlocksparseTransformer):
        raise TypeError(f"bst must be a BlocksparseTransformer, got {type(bst).__name__}")
    shape, expected = list(np.shape(weights)), [bst.heads, bst.blocks, *bst.blk_shape]
    if shape[1:] != expected:
        sizes = ", ".join(map(str, expected))
        raise ValueError(f"weights must be packed, of shape [batch, {sizes}], got {shape}")
    sample = weights[whole_number("batch", batch, -shape[0], shape[0] - 1)]
    return plot_weights(
        bst.layout._grid, bst.nt_lut, real_array("weights", sample).astype(np.float32)
    )
