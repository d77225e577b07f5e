"""The attention of zentorch, AMD's extension of PyTorch. It must match PyTorch's version."""

from typing import Any

import torch
import zentorch  # noqa: F401 (it registers the operator)


def attention(q: Any, k: Any, v: Any, attn_mask: Any = None, is_causal: bool = False) -> Any:
    """On [batch, heads, length, size]."""
    return torch.ops.zentorch.zentorch_sdpa(q, k, v, is_causal=is_causal, attn_mask=attn_mask)[0]
