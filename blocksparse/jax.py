"""Block-sparse attention for JAX.

These functions run NumPy arrays in JAX, whereas `blocksparse.attention` runs them in TensorFlow.
"""

from blocksparse._backends.jax.backend import JAX as _JAX
from blocksparse._fused.attention import attention_for as _attention_for
from blocksparse._stand_ins.jax import dot_product_attention

__all__ = ["attention", "dot_product_attention"]

attention = _attention_for(__name__, lambda *_: _JAX)
