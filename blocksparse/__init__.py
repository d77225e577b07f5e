"""Block-sparse attention kernels."""

from blocksparse import _pickled_names, patterns
from blocksparse._backends import choice as _choice
from blocksparse._chain.dense import (
    clear_bst_constants,
    float_cast,
    masked_softmax,
    softmax,
    softmax_cross_entropy,
    transpose_0213,
)
from blocksparse._fused import selection_trees as _selection_trees
from blocksparse._fused.attention import attention
from blocksparse._fused.merge import merge
from blocksparse._fused.selection import Selection
from blocksparse._fused.top_blocks import top_blocks
from blocksparse._layout import Layout
from blocksparse._layout.partition import Partition
from blocksparse._plot_attention import plot_attention
from blocksparse._sharded.attention import sharded_attention
from blocksparse.transformer import BlocksparseTransformer

__all__ = [
    "BlocksparseTransformer",
    "Layout",
    "Partition",
    "Selection",
    "attention",
    "clear_bst_constants",
    "float_cast",
    "masked_softmax",
    "merge",
    "patterns",
    "plot_attention",
    "sharded_attention",
    "softmax",
    "softmax_cross_entropy",
    "top_blocks",
    "transpose_0213",
]

_pickled_names.register()
_selection_trees.register()
_choice.register_ops_with_tensorflow()
