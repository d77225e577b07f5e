"""A Keras attention layer on the fused op."""

from blocksparse._keras import recomputing as _recomputing
from blocksparse._keras.layer import BlocksparseAttention

__all__ = ["BlocksparseAttention"]

_recomputing.keep_seeds_in_remat()
