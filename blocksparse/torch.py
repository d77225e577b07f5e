"""Block-sparse attention for PyTorch.

Import this module before you load an exported program, since it registers the operators.
"""

from blocksparse._backends.torch.eager import backend_for as _backend_for
from blocksparse._fused.attention import attention_for as _attention_for
from blocksparse._stand_ins.torch import scaled_dot_product_attention

__all__ = ["attention", "scaled_dot_product_attention"]

attention = _attention_for(__name__, _backend_for)
