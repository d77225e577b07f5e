"""The fused op for PyTorch. Importing this registers the operators that exported programs call."""

from blocksparse._backends.torch.eager import backend_for as _backend_for
from blocksparse._fused.attention import attention_for as _attention_for

__all__ = ["attention"]

attention = _attention_for(__name__, _backend_for)
