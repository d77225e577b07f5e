"""Sparse attention for the models of Hugging Face Transformers."""

from __future__ import annotations

import re as _re
from typing import TYPE_CHECKING

import transformers as _library

from blocksparse import _checks
from blocksparse._transformers import attention as _attention
from blocksparse._transformers import layouts as _layouts
from blocksparse._transformers import masks as _masks

if TYPE_CHECKING:
    from collections.abc import Callable

    from blocksparse.patterns import Pattern

__all__ = ["register"]

# Transformers and its models take these for their own implementations, or for a hub's kernel.
_RESERVED = _re.compile(r"^eager$|^$|sdpa|flash|flex_attention|[|/]")


def register(
    name: str,
    pattern: Pattern | str | Callable[[int], Pattern | str | None] | None = None,
    block_size: int = 64,
    top_blocks: int | None = None,
) -> str:
    """Makes `name` an attention implementation, and returns it for `set_attn_implementation`.

    Self-attention then sees what both the model's own mask and `pattern` allow. With neither
    `pattern` nor `top_blocks`, results are those of `eager` at every real token. In a model with
    several towers, `set_attn_implementation({"text_config": name})` leaves the others alone.

    Args:
        name: registering it again changes every model that uses it.
        pattern: a pattern, its text, or a function from a layer's index to one or to None. Its
            positions count from each sample's first real token, and anew in each packed document.
        block_size: 8, 16, 32 or 64, for `pattern` or `top_blocks`.
        top_blocks: in place of a pattern, how many key blocks `blocksparse.top_blocks` keeps in a
            prompt: for each block of queries or, while training, for each query. Decoding is exact,
            and a layer whose own window or chunks hide something keeps those instead.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if _RESERVED.search(name):
        raise ValueError(
            "name must not be empty or 'eager', nor hold 'sdpa', 'flash', 'flex_attention', '|' "
            f"or '/', which mean something to Transformers, got {name!r}"
        )
    block_size = _checks.block_size_of(block_size)
    if top_blocks is not None:
        top_blocks = _checks.whole_number("top_blocks", top_blocks, 1, _checks.MAX_BLOCKS)
        if pattern is not None:
            raise ValueError("top_blocks takes the place of a pattern, but both were given")
    attend = _attention.attention_function(_layouts.enrol(pattern), block_size, top_blocks)
    _library.AttentionInterface.register(name, attend)
    _library.AttentionMaskInterface.register(name, _masks.describe)
    return name
