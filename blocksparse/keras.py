"""Block-sparse attention for Keras 3: a layer, and a function that converts a whole model."""

from blocksparse._keras import recomputing as _recomputing
from blocksparse._keras.layer import BlocksparseAttention
from blocksparse._keras.sparsify.model import sparsify
from blocksparse._keras.sparsify.summary import summary

__all__ = ["BlocksparseAttention", "sparsify", "summary"]

_recomputing.keep_seeds_in_remat()
